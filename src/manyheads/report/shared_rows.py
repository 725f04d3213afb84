"""The log loss of a sweep's runs on the validation rows that they share, where each was judged on others."""

from collections import defaultdict
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from manyheads.heads.scored import LARGEST_LOG_LOSS
from manyheads.pipeline.folder import PREDICTIONS
from manyheads.pipeline.settings import FileSettings

# The keys of a file that leave its rows and their labels the same.
_SAME_ROWS = {f"data.{name}" for name in FileSettings.defaults()} - {"data.path", "data.target", "data.val_path"}
_FEWEST_SHARED, _LEAST_SHARE = 50, 0.25  # rows; and of those of the run that has the fewest


class Shared(NamedTuple):
    log_losses: dict[Path, float]  # by the jobs' folders; empty if all runs of a seed held out the same rows
    rows: int  # the fewest of any seed


def shared_log_losses(groups: list[list[Any]]) -> Shared | None:
    """Each group's jobs differ only in their seed. None if the groups cannot be compared on enough rows."""
    jobs = [job for group in groups for job in group if "validation_checksum" in job.metrics]
    seeds = {frozenset(job.metrics.get("seed") for job in group) for group in groups}
    data = {
        tuple((key, value) for key, value in job.settings.items() if key.startswith("data") and key not in _SAME_ROWS)
        for job in jobs
    }
    if len(seeds) > 1 or len(data) > 1:
        return None
    peers = defaultdict(list)
    for job in jobs:
        peers[job.metrics["seed"]].append(job)
    if all(len({job.metrics["validation_checksum"] for job in own}) == 1 for own in peers.values()):
        return Shared({}, 0)
    losses: dict[Path, float] = {}
    counts = []
    for own in peers.values():
        tables = [_validation_rows(job.folder) for job in own]
        shared = reduce(lambda first, second: first.intersection(second), (table.index for table in tables))
        if len(shared) < max(_FEWEST_SHARED, _LEAST_SHARE * min(map(len, tables))):
            return None
        losses |= {job.folder: _log_loss(table.loc[shared]) for job, table in zip(own, tables, strict=True)}
        counts.append(len(shared))
    return Shared(losses, min(counts))


def _validation_rows(folder: Path) -> Any:
    import pandas as pd

    table = pd.read_csv(
        folder / PREDICTIONS, usecols=lambda name: name in ("file", "row", "split", "p_label", "weight")
    )
    return table[table["split"] == "val"].set_index([name for name in ("file", "row") if name in table])


def _log_loss(rows: Any) -> float:
    with np.errstate(divide="ignore"):
        losses = (-np.log(rows["p_label"])).clip(upper=LARGEST_LOG_LOSS)
    return float(np.average(losses, weights=rows["weight"].fillna(1) if "weight" in rows else None))
