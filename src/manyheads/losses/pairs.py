"""The task of one-vs-one, in which a row touches only the pairs that hold its class."""

from typing import NamedTuple

import torch
from torch import Tensor

from manyheads._utils.matrix import Rows, take_rows
from manyheads._utils.memory import slices
from manyheads.losses.tasks import Block, Task

_FREE_PADDING = 4096  # rows, which cost a GPU less than another block would


class _ClassRun(NamedTuple):
    """Some of one class's rows, among all rows sorted by class."""

    length: int
    start: int
    place: int  # of the class, among those that have rows


def _batches(runs: list[_ClassRun], most: int, width: int) -> list[list[_ClassRun]]:
    """Runs of like length together, the longest first, such that padding does little more than double the rows.
    The `width` weight vectors of a run take as much memory as that many rows."""
    batches: list[list[_ClassRun]] = []
    rows = 0
    for run in sorted(runs, reverse=True):
        longest, count = (batches[-1][0].length, len(batches[-1]) + 1) if batches else (0, 0)
        if not batches or count * max(longest, width) > most or count * longest > 2 * rows + _FREE_PADDING:
            batches.append([])
            rows = 0
        batches[-1].append(run)
        rows += run.length
    return batches


class PairTask(Task):
    """A row touches only the K − 1 pairs that hold its class, so rows are grouped by class."""

    @property
    def width(self) -> int:
        return self.num_classes - 1

    def compact_target(self, rows: Rows) -> Tensor:
        return self._places() >= take_rows(self.target, rows)[:, None]

    def select_scores(self, scores: Tensor, rows: Rows) -> Tensor:
        return scores.gather(-1, self._pairs_of(take_rows(self.target, rows)))

    def blocks(self, most: int, batched: bool = False, gather_below: float = 1.0) -> list[Block]:
        counted = self.weight.nonzero()[:, 0]
        classes, order = self.target[counted].sort(stable=True)
        present, sizes = classes.unique_consecutive(return_counts=True)
        rows, pairs, runs, first = counted[order], self._pairs_of(present), [], 0
        for place, size in enumerate(sizes.tolist()):
            runs += [_ClassRun(run.stop - run.start, first + run.start, place) for run in slices(size, most)]
            first += size
        if not batched:
            return [Block(rows[run.start : run.start + run.length], pairs[run.place]) for run in runs]
        blocks = []
        for batch in _batches(runs, most, self.width):
            lengths, starts, places = torch.tensor(batch, device=rows.device).T
            steps = torch.arange(batch[0].length, device=rows.device)
            is_padding = steps >= lengths[:, None]
            padded = rows[starts[:, None] + steps.where(~is_padding, 0)]
            blocks.append(Block(padded.flatten(), pairs[places].flatten(), len(batch), is_padding.flatten()))
        return blocks

    def _places(self) -> Tensor:
        return torch.arange(self.width, device=self.target.device)

    def _pairs_of(self, classes: Tensor) -> Tensor:
        """(n, K − 1): the index of each pair that holds the class, in the order of the other class."""
        own = classes[:, None]
        other = torch.where(self._places() < own, self._places(), self._places() + 1)
        first, second = torch.minimum(own, other), torch.maximum(own, other)
        return first * (2 * self.num_classes - first - 1) // 2 + second - first - 1
