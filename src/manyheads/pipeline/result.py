"""What the steps of a run hand on. None of it holds the features."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from manyheads.metrics.base import Evaluation
from manyheads.model import Model
from manyheads.pipeline.measure import Predictions
from manyheads.pipeline.report_data import ReportData
from manyheads.progress import Reporter
from manyheads.ranks import Ranks
from manyheads.scored import Scored


class RunContext(NamedTuple):
    """Where a run keeps its checkpoints and logs, the processes that share it, and who is told of its progress."""

    folder: Path | None
    ranks: Ranks
    report: Reporter


@dataclass
class Fitted:
    l2: float
    details: dict[str, Any]  # for metrics.json
    # Rows scored by a fit that did not see them: of the validation split if there is one, else of the training split.
    held_out: Scored | None


@dataclass(frozen=True)
class Result:
    model: Model
    metrics: dict[str, Any]  # the content of metrics.json
    evaluation: Evaluation | None  # of the test rows, or else of the validation rows
    report_data: ReportData


@dataclass(frozen=True)
class Trained(Result):
    record: dict[str, Any]  # the content of run.json
    predictions: Predictions
