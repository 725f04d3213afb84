"""`mh.evaluate`. The pipeline and the report are imported only once they are needed."""

import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from manyheads._utils.progress import Reporter, lines
from manyheads.errors import DataWarning, InputError
from manyheads.model import Model, load
from manyheads.pipeline.devices import chosen_device
from manyheads.pipeline.folder import METRICS, PREDICTIONS, RECORD, check_free, locked, write_json
from manyheads.pipeline.settings import EvaluateSettings

if TYPE_CHECKING:
    from manyheads.pipeline.result import Result


def evaluate(
    model: Any, data: Any, target: Any = None, *, out: str | Path | None = None, **settings: Any
) -> dict[str, Any]:
    """Measure a model on labelled rows that it was not trained on, as `manyheads evaluate` does.

    Args:
        model: A `Model`, which stays on its device, or the folder of one.
        data: N rows as `predict` takes them, a pair (features, target), or the path of a file, which is streamed.
        target: The N labels, or the name of their column if it is not that of training.
        out: A new folder for report.html, metrics.json and predictions.csv. Without it, nothing is written.
        settings: The command's other keys, such as `weight` and `separator`.

    Returns:
        The figures that a run has under `metrics["test"]`. Labels that the model never saw, and columns that have
        drifted from training, are named there and in a warning.

    Example:
        >>> model = mh.train(torch.eye(2).repeat(20, 1), target=["ham", "spam"] * 20).model
        >>> figures = mh.evaluate(model, torch.eye(2).repeat(2, 1), ["ham", "spam", "ham", "ham"])
        >>> figures["accuracy"], [round(end, 2) for end in figures["intervals"]["accuracy"]]
        (0.75, [0.3, 0.95])
    """
    if target is None and isinstance(data, tuple) and len(data) == 2:
        data, target = data
    given = {"model": model, "input": data, "target": target, "out": out}
    chosen = EvaluateSettings.of(given | settings)
    result = execute(chosen, lines(chosen.progress))
    drifts = result.metrics["test"].get("moved_columns", {})
    drifted = " ".join([f"{name!r} has drifted from training: {how}." for name, how in drifts.items()][:10])
    for warning in (*result.warnings, *([DataWarning(drifted)] if drifted else [])):
        warnings.warn(warning, stacklevel=2)
    return result.metrics["test"]


def execute(settings: EvaluateSettings, report: Reporter) -> "Result":
    """The one way that an evaluation goes, from Python and from the command."""
    from manyheads.io.output import table_writer
    from manyheads.pipeline.evaluate import evaluate_model

    model = settings.model
    if isinstance(model, str):
        model = load(model).to(chosen_device(settings.device))
    elif not isinstance(model, Model):
        raise InputError(
            f"the model is a {type(model).__name__}; give a manyheads.Model, such as run.model, or its folder."
        )
    if settings.out is None:
        return evaluate_model(model, settings, report, None)
    from manyheads.report.run_page import run_page

    with locked(folder := Path(settings.out).expanduser()):
        check_free(folder, resume=False)
        if (folder / RECORD).exists():
            raise InputError(f"{folder} holds a run. Give a new folder with out=.")
        with table_writer(folder / PREDICTIONS) as write:
            result = evaluate_model(model, settings, report, write)
        run_page(result).write(folder)
        write_json(folder / METRICS, result.metrics)
    return result
