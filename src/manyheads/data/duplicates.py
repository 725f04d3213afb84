"""Rows that are copies of each other. One on each side of a split would let a model be tested on what it has seen."""

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
from scipy.sparse import coo_array, csgraph
from torch import Tensor

from manyheads.matrix import Matrix
from manyheads.memory import rows_within, slices

_BLOCK_ENTRIES, _SAMPLE_ROWS, _SAMPLE_COLUMNS = 2**20, 5000, 1024
_MIXER, _NEARLY_ALL = np.int64(0x2545F4914F6CDD1D), 0.9
_MOST_IDENTIFIERS = 3  # columns in which no two rows agree, and which a copy may therefore differ in
# Rows repeat by nature if there are so few different ones, or each stands so often, or chance explains this share.
_FEWEST_DIFFERENT, _MOST_COPIES, _BY_CHANCE = 20, 20, 0.02
_FEWEST_CONTENTS = 10  # different texts or images, below which they too are categories
_MANY_MEASUREMENTS, _SELDOM = 10, 0.1  # so many columns that seldom agree describe no mere category


def copies_in_columns(columns: Iterable[np.ndarray], rows: int) -> np.ndarray | None:
    """A number for each row that copies share, or None if there are none. Each column is a code for each cell."""
    keys, identifiers = np.zeros(rows, dtype=np.int64), 0
    kept: list[np.ndarray] = []
    doubtful: list[np.ndarray] = []  # ids with a few gaps or repeats, or else measurements with few copies
    for codes in columns:
        if codes.max() + 1 == rows:
            identifiers += 1
        elif codes.max() >= _NEARLY_ALL * rows and len(doubtful) < _MOST_IDENTIFIERS:
            doubtful.append(codes)
        else:
            keys = keys * _MIXER + codes
            kept.append(codes.astype(np.int32))
        # Most tables are settled by their first few columns.
        if identifiers > _MOST_IDENTIFIERS or (len(kept) in (2, 4, 8, 16) and len(np.unique(keys)) == rows):
            return None
    doubtful.sort(key=np.max, reverse=True)
    while (
        copies := _unless_by_nature(keys, lambda some: [_agreement(one[some]) for one in kept])
    ) is None and doubtful:
        kept.append(doubtful.pop())
        keys = keys * _MIXER + kept[-1]
    return copies


def copies_in_matrix(features: Matrix) -> np.ndarray | None:
    def agreements(sample: np.ndarray) -> Sequence[float]:
        block = features.take(torch.from_numpy(sample))
        if features.sparse:
            filled = block.col_indices().unique(return_counts=True)[1].cpu().numpy() / len(sample)
            return (filled**2 + (1 - filled) ** 2).tolist()
        columns = block[:, :: 1 + features.width // _SAMPLE_COLUMNS].cpu().double().numpy().T
        return [_agreement(column) for column in columns]

    return _unless_by_nature(row_hashes(features), agreements)


def with_same_content(copies: np.ndarray | None, columns: Iterable[np.ndarray]) -> np.ndarray | None:
    """Also take for copies the rows that share a text, an image or a vector, whatever their other cells hold.

    Each column is a code for each cell. A value that stands very often is a category, or means that there is none.
    """
    for codes in columns:
        rows, is_common = len(codes), np.bincount(codes)[codes] > _MOST_COPIES
        own = np.unique(np.where(is_common, rows + np.arange(rows), codes), return_inverse=True)[1]
        own = own if copies is None else joined_groups(own, torch.from_numpy(copies)).numpy()
        # Several columns can chain most rows into one group, which no split could part.
        largest = np.bincount(own).max()
        if largest > 1 and own.max() + 1 >= _FEWEST_CONTENTS and largest <= max(_MOST_COPIES, rows / _FEWEST_DIFFERENT):
            copies = own
    return copies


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


def joined_groups(copies: np.ndarray, groups: Tensor | None) -> Tensor:
    """Groups in which both the copies and the user's own groups stay whole."""
    if groups is None:
        return torch.from_numpy(copies)
    own = groups.numpy() + len(copies)
    links = coo_array((np.ones(len(copies), dtype=bool), (copies, own)), shape=(own.max() + 1,) * 2)
    return torch.from_numpy(csgraph.connected_components(links, directed=False)[1][copies].astype(np.int64))


def _unless_by_nature(keys: np.ndarray, agreements: Callable[[np.ndarray], Sequence[float]]) -> np.ndarray | None:
    """`agreements` gives, for a sample of different rows, how often two of them agree in each column."""
    _, firsts, groups = np.unique(keys, return_index=True, return_inverse=True)
    different, repeats = len(firsts), len(keys) - len(firsts)
    if not repeats or different < _FEWEST_DIFFERENT:
        return None
    firsts, groups = np.sort(firsts), firsts.argsort().argsort()[groups]  # numbered by the file's order alone
    shares = agreements(firsts[:: 1 + different // _SAMPLE_ROWS])
    if len(keys) > _MOST_COPIES * different and sum(share < _SELDOM for share in shares) < _MANY_MEASUREMENTS:
        return None
    expected = math.comb(different, 2) * math.prod(shares)
    return groups if expected <= _BY_CHANCE * min(repeats, different) else None


def _agreement(values: np.ndarray) -> float:
    return float(np.square(np.unique(values, return_counts=True)[1] / len(values)).sum())
