"""The comparison at the end of a sweep: a table on the screen, summary.csv, and a page."""

import math
import statistics
from collections import defaultdict
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from manyheads.heads.scored import LARGEST_LOG_LOSS
from manyheads.io.output import table_writer
from manyheads.pipeline.folder import PREDICTIONS
from manyheads.pipeline.settings import FileSettings
from manyheads.plots.style import data_url
from manyheads.report.view import METRIC_NAMES, console, plain, rendered, shown, table, write_page

_MOST_PICTURES = 12


@dataclass
class SweepJob:
    folder: Path
    settings: dict[str, str]  # of the swept keys
    metrics: dict[str, Any] | None
    failure: str | None

    @property
    def label(self) -> str:
        return _label(self.settings)


@dataclass
class Group:
    """The finished jobs that differ only in their seed."""

    settings: dict[str, str]
    jobs: list[SweepJob]

    def spread(self, part: str, metric: str) -> tuple[float | None, float | None]:
        """The mean and the standard deviation, as far as there are values for them."""
        parts = [(job.metrics or {}).get(part, {}) for job in self.jobs]
        values = [measured[metric] for measured in parts if metric in measured]
        return statistics.fmean(values) if values else None, statistics.stdev(values) if len(values) > 1 else None

    @property
    def validation_loss(self) -> float:
        losses = (self.spread(part, "log_loss")[0] for part in ("shared_val", "val"))
        return next((loss for loss in losses if loss is not None), math.inf)


def report_sweep(jobs: list[SweepJob], folder: Path) -> None:
    groups: dict[str, Group] = {}
    for job in jobs:
        settings = {key: value for key, value in job.settings.items() if key != "seed"}
        groups.setdefault(_label(settings), Group(settings, [])).jobs += [] if job.failure else [job]
    basis = _put_on_shared_rows([group for group in groups.values() if group.jobs])
    ranked = sorted(groups.values(), key=lambda group: (not group.jobs, group.validation_loss))
    finished, failed = [group for group in ranked if group.jobs], [job for job in jobs if job.failure]
    _write_csv(ranked, failed, folder / "summary.csv")

    rows, screen = _table(finished), console()
    text_columns = len(ranked[0].settings)
    if finished:
        screen.print(f"\nRanked by validation log loss{basis}:", table(rows, left=text_columns))
    for job in failed:
        screen.print(plain(f"Run {job.folder.name} ({job.label}) failed: {job.failure}"), style="red", soft_wrap=True)
    page = rendered(
        "sweep.html",
        jobs=len(jobs),
        basis=basis,
        best=_label(finished[0].settings) if len(finished) > 1 and finished[0].validation_loss < math.inf else "",
        groups=finished,
        failed=failed,
        table=rows,
        text_columns=text_columns,
        regions=_regions([group for group in groups.values() if group.jobs]),
    )
    write_page(folder / "report.html", page)


def _put_on_shared_rows(groups: list[Group]) -> str:
    """Returns the words that qualify the ranking."""
    if all(group.validation_loss == math.inf for group in groups):
        return ", which no run has"
    if (shared := shared_log_losses([group.jobs for group in groups])) is None:
        return ", though the runs held out different rows, which makes the order unsure"
    for job in (job for group in groups for job in group.jobs if job.folder in shared.log_losses):
        job.metrics = (job.metrics or {}) | {"shared_val": {"log_loss": shared.log_losses[job.folder]}}
    return f", on the {shared.rows:,} rows that all runs held out" if shared.log_losses else ""


def _table(groups: list[Group]) -> list[list[str]]:
    if not groups:
        return []
    headline = "macro_f1" if any(group.spread("val", "micro_f1")[0] is not None for group in groups) else "accuracy"
    columns = [(part, metric) for part in ("val", "test") for metric in ("log_loss", headline)]
    columns = [("shared_val", "log_loss"), *columns] if groups[0].spread("shared_val", "log_loss")[0] else columns
    names = [f"{part.replace('_', ' ')} {metric.replace('_', ' ').replace('f1', 'F1')}" for part, metric in columns]

    def cell(group: Group, part: str, metric: str) -> str:
        mean, deviation = group.spread(part, metric)
        return shown(metric, mean) + ("" if deviation is None else f" ± {shown(metric, deviation)}")

    return [[*groups[0].settings, "runs", *names, "fit time"]] + [
        [
            *group.settings.values(),
            str(len(group.jobs)),
            *(cell(group, *column) for column in columns),
            f"{group.spread('fit', 'seconds')[0]:.1f} s",
        ]
        for group in groups
    ]


def _write_csv(groups: list[Group], failed: list[SweepJob], path: Path) -> None:
    columns: dict[str, list[Any]] = {key: [group.settings[key] for group in groups] for key in groups[0].settings}
    columns["runs"] = [len(group.jobs) for group in groups]
    columns["failed"] = [sum(group.settings.items() <= job.settings.items() for job in failed) for group in groups]
    for part, metric in [
        *((part, metric) for part in ("shared_val", "val", "test") for metric in METRIC_NAMES),
        ("fit", "seconds"),
    ]:
        means, deviations = zip(*(group.spread(part, metric) for group in groups), strict=True)
        if any(mean is not None for mean in means):
            columns |= {f"{part}_{metric}": list(means), f"{part}_{metric}_std": pa.array(deviations, pa.float64())}
    columns["folders"] = ["|".join(job.folder.name for job in group.jobs) for group in groups]
    with table_writer(path) as write:
        write(pa.table(columns))


def _regions(groups: list[Group]) -> list[dict[str, Any]]:
    firsts = [(group.jobs[0], group.jobs[0].folder / "decision_regions.png") for group in groups]
    return [
        {"label": job.label, "picture": data_url(picture.read_bytes()), "plane": (job.metrics or {}).get("plane")}
        for job, picture in firsts[:_MOST_PICTURES]
        if picture.is_file()
    ]


def _label(settings: dict[str, str]) -> str:
    return " ".join(f"{key}={value}" for key, value in settings.items())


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
