"""Rows that are duplicates. One on each side of a split would let a model be tested on what it has seen.

Rows are compared by keys: an integer for each, which equal rows or equal cells share.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import coo_array, csgraph

from manyheads._utils.matrix import Matrix
from manyheads._utils.memory import rows_within, slices

_BLOCK_ENTRIES, _SAMPLE_ROWS, _SAMPLE_COLUMNS = 2**20, 5000, 1024
_MIXER = np.int64(0x2545F4914F6CDD1D)
_BY_CHANCE, _NO_CHANCE = 0.1, 2.0**-32  # a share of the repeats, and the chance that two rows are equal
_MOST_COPIES = 20  # of a text, an image or a vector. One that stands more often is a category, or means none.


class Repeats(NamedTuple):
    keys: np.ndarray  # of the rows
    are_by_nature: bool = False  # so that they are no duplicates


def equal_in_all_columns(columns: Iterable[np.ndarray], rows: int) -> Repeats | None:
    """The keys of the rows, from those of each column's cells. None if no two rows are equal."""
    keys, agreements = np.zeros(rows, dtype=np.int64), []
    for count, cells in enumerate(columns, 1):
        keys = keys * _MIXER + cells
        agreements.append(_agreement(cells[:: 1 + rows // _SAMPLE_ROWS]))
        if count.bit_count() == 1 and len(np.unique(keys)) == rows:  # most tables are settled by a few columns
            return None
    return _repeats(keys, lambda: agreements)


def equal_rows(features: Matrix) -> Repeats | None:
    def agreements() -> Sequence[float]:
        block = features.take(torch.arange(0, len(features), 1 + len(features) // _SAMPLE_ROWS))
        if features.sparse:
            filled = block.col_indices().unique(return_counts=True)[1].cpu().numpy() / len(block)
            return (filled**2 + (1 - filled) ** 2).tolist()
        return list(map(_agreement, block[:, :: 1 + features.width // _SAMPLE_COLUMNS].cpu().double().numpy().T))

    return _repeats(row_hashes(features), agreements)


def sharing_content(cells: np.ndarray, is_filled: np.ndarray) -> Repeats:
    """The keys of the rows, from those of a column of texts, images or vectors."""
    _, keys, counts = np.unique(cells, return_inverse=True, return_counts=True)
    return Repeats(np.where((counts[keys] > _MOST_COPIES) | ~is_filled, len(keys) + np.arange(len(keys)), keys))


def connected(partitions: Sequence[np.ndarray]) -> np.ndarray:
    """A group for each row, such that rows which share a key in any of the `partitions` share their group."""
    rows = len(partitions[0])
    firsts = [np.unique(keys, return_index=True, return_inverse=True) for keys in partitions]
    ends = np.concatenate([first[inverse] for _, first, inverse in firsts])
    links = coo_array((np.ones(len(ends), dtype=bool), (np.arange(len(ends)) % rows, ends)), shape=(rows, rows))
    return csgraph.connected_components(links, directed=False)[1].astype(np.int64)


def row_hashes(features: Matrix) -> np.ndarray:
    """(N,): a sum of each entry's bits times its column's factor, which rounding cannot make differ between blocks."""
    factors = torch.from_numpy(np.random.default_rng(0).integers(2**62, size=features.width) * 2 + 1)
    hashes = torch.zeros(len(features), dtype=torch.int64, device="cpu")
    for run in slices(len(features), rows_within(_BLOCK_ENTRIES, features.row_entries)):
        block = features.take(run).cpu()
        bits = (block.values() if features.sparse else block).double().contiguous().view(torch.int64)
        bits = bits ^ (bits >> 29)  # since the low bits of a round number are all 0
        if features.sparse:
            sums = torch.cat([hashes[:0].new_zeros(1), (bits * factors[block.col_indices()]).cumsum(0)])
            hashes[run] = sums[block.crow_indices()].diff()
        else:
            hashes[run] = bits.mul_(factors).sum(1)
    return hashes.numpy()


def _repeats(keys: np.ndarray, agreements: Callable[[], Sequence[float]]) -> Repeats | None:
    """Rows repeat by nature if their columns are so coarse that chance explains it. `agreements` gives the chance that
    two rows agree in each column."""
    if not (repeats := len(keys) - (different := len(np.unique(keys)))):
        return None
    # Where most rows are repeats, columns such as a shop's id and its name need not be independent.
    least = _NO_CHANCE if repeats > different else _BY_CHANCE * repeats / math.comb(len(keys), 2)
    return Repeats(keys, math.prod(agreements()) >= least)


def _agreement(values: np.ndarray) -> float:
    return float(np.square(np.unique(values, return_counts=True)[1] / len(values)).sum())
