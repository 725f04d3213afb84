"""The names of `import manyheads as mh`. They need torch alone: `train` and `evaluate` import the pipeline and the
report only when they are called."""

import html
import shutil
import warnings
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from manyheads._utils.progress import Reporter, lines
from manyheads._utils.ranks import Ranks, chosen_device
from manyheads.decisions.conformal import conformalize
from manyheads.decisions.priors import estimate_priors, set_priors
from manyheads.decisions.temperature import calibrate
from manyheads.decisions.thresholds import tune_thresholds
from manyheads.errors import ConvergenceWarning, DataWarning, InputError
from manyheads.heads import (
    METHODS,
    AsymmetricHead,
    CosineHead,
    FocalHead,
    Head,
    MultiClassHead,
    MultiLabelHead,
    OneVsOneHead,
    OneVsRestHead,
    SoftmaxHead,
)
from manyheads.heads.calibrated import saved_values
from manyheads.heads.functional import linear_binary_cross_entropy, linear_cross_entropy
from manyheads.losses.targets import LabelIndices
from manyheads.model import Model, load
from manyheads.model.embedding import embed
from manyheads.pipeline.folder import (
    METRICS,
    MODEL,
    PREDICTIONS,
    RECORD,
    Record,
    check_free,
    claimed,
    locked,
    record_of,
    write_json,
)
from manyheads.pipeline.keywords import keywords_help, settings_from
from manyheads.pipeline.settings import EvaluateSettings, TrainSettings
from manyheads.sampling import sample, temperature_for, token_probs
from manyheads.solver.fit import FitResult, fit, fit_path

if TYPE_CHECKING:
    from manyheads.pipeline.result import Result, Trained

__all__ = [
    "METHODS",
    "AsymmetricHead",
    "ConvergenceWarning",
    "CosineHead",
    "DataWarning",
    "FitResult",
    "FocalHead",
    "Head",
    "InputError",
    "LabelIndices",
    "Model",
    "MultiClassHead",
    "MultiLabelHead",
    "OneVsOneHead",
    "OneVsRestHead",
    "Run",
    "SoftmaxHead",
    "calibrate",
    "conformalize",
    "embed",
    "estimate_priors",
    "evaluate",
    "fit",
    "fit_path",
    "linear_binary_cross_entropy",
    "linear_cross_entropy",
    "load",
    "sample",
    "set_priors",
    "temperature_for",
    "token_probs",
    "train",
    "tune_thresholds",
]


class Run:
    """What `train` made. It prints as the summary, and shows as the report in a notebook.

    If you set another threshold or calibration on its model, the metrics, the predictions and the report follow.

    Examples:
        >>> run = mh.train(torch.eye(3).repeat(20, 1), target=["a", "b", "c"] * 20)
        >>> run.model.predict(torch.eye(3)).tolist(), run.metrics["test"]["accuracy"]
        (['a', 'b', 'c'], 1.0)
    """

    def __init__(self, result: "Trained") -> None:
        self._result, self._predictions = result, None
        self._calibration = self._present_calibration()

    @property
    def model(self) -> Model:
        """The calibrated `Model`, which reads rows as they were given.

        Examples:
            >>> mh.train(torch.eye(3).repeat(20, 1), target=[0, 1, 2] * 20).model.classes
            [0, 1, 2]
        """
        return self._result.model

    @property
    def metrics(self) -> dict[str, Any]:
        """The content of metrics.json.

        Examples:
            >>> mh.train(torch.eye(3).repeat(20, 1), target=[0, 1, 2] * 20).metrics["test"]["accuracy"]
            1.0
        """
        return self._current().metrics

    @property
    def predictions(self) -> Any:
        """A DataFrame under the input's index, with each row that was scored by a fit that did not see it: its
        `split`, `label` and `prediction`, and `p_label`, the probability that was given to the label.

        Examples:
            >>> run = mh.train(torch.eye(3).repeat(20, 1), target=[0, 1, 2] * 19 + [0, 1, 0], folds=5)
            >>> run.predictions.sort_values("p_label").index[:1].tolist()
            [59]
        """
        result = self._current()
        if self._predictions is None:
            self._predictions = result.predictions_frame()
        return self._predictions

    def save(self, folder: str | Path) -> None:
        """Write to a new `folder` what `train` writes to `out`.

        Examples:
            >>> mh.train(torch.eye(3).repeat(20, 1), target=[0, 1, 2] * 20).save("three")
            >>> mh.load("three").classes
            [0, 1, 2]
        """
        if not self.model.head._is_current():
            raise InputError("the model's weights have changed since this run measured them. Use run.model.save.")
        with claimed(folder := Path(folder).expanduser(), self._result.record, resume=False):
            _write(self._current(), folder)

    def __repr__(self) -> str:
        from manyheads.report.terminal import summary

        return summary(self._current())

    def _repr_html_(self) -> str:
        """In a frame, so that the page's style stays out of the notebook's."""
        from manyheads.report.page import run_page

        page = html.escape(run_page(self._current()).html)
        return f'<iframe sandbox srcdoc="{page}" style="width: 100%; height: 80vh; border: 0"></iframe>'

    def _present_calibration(self) -> dict[str, Any]:
        return {name: value.tolist() for name, value in saved_values(self.model.head).items()}

    def _current(self) -> "Trained":
        """Measured again, if the model has been given another threshold or the like."""
        if (calibration := self._present_calibration()) != self._calibration:
            from manyheads.pipeline.train import measured

            self._result, self._predictions, self._calibration = measured(self._result), None, calibration
        return self._result


def train(
    data: Any,
    target: Any = None,
    *,
    test: Any = None,
    validation: Any = None,
    out: str | Path | None = None,
    method: Any = "softmax",
    backbone: Any = None,
    **settings: Any,
) -> Run:
    """Read, split, encode, fit, calibrate and measure, as `manyheads train` does and with the same numbers.

    Args:
        data: A DataFrame, the path of a file or of a folder of images, an array (N, ...) or a sparse matrix (N, D),
            or a `Dataset`. Or a list of DataFrames or paths, whose rows train together.
        target: The name of the label column, a list of names of 0/1 columns, or the labels themselves.
        test, validation: Rows like `data`, or a pair (features, target). Without them, rows are held out.
        out: The run's folder. Without it, nothing is written.
        method: A name, such as "softmax", "ovr", "ovo" or "multilabel"; a subclass of `Head`; or a head,
            which is copied.
        backbone: "mlp"; or a module from the encoded rows to the head's features, which is copied.
        settings: The command's config keys, without the prefix `data.`. A group takes a dict, as in
            `fit={"kind": "sgd", "patience": 3}` and `trainer={"max_epochs": 5}`.

    Returns:
        A `Run`. What its summary warns of is also raised as a warning.

    Examples:
        >>> import pandas as pd
        >>> table = pd.DataFrame({"length": [1.0, 1.2, 4.9, 5.3] * 10, "kind": ["ant", "ant", "bee", "bee"] * 10})
        >>> mh.train(table, target="kind", seed=1).model.predict({"length": 5.0}).tolist()
        ['bee']
    """
    given = {
        "target": target,
        "test": test,
        "validation": validation,
        "out": out,
        "method": method,
        "backbone": backbone,
    }
    chosen = settings_from(data, given | settings)
    result = execute_run(chosen, lines(chosen.progress), Ranks())
    assert result is not None
    verdict = [DataWarning(result.metrics["verdict"])] if result.metrics["verdict"] else []
    for warning in (*verdict, *result.warnings):
        warnings.warn(warning, stacklevel=2)
    return Run(result)


train.__doc__ = (train.__doc__ or "").replace("\n    Returns:", f"\n{keywords_help()}\n    Returns:")


def execute_run(
    settings: TrainSettings, report: Reporter, ranks: Ranks, repeated: Record | None = None
) -> "Trained | None":
    """The one way that a run goes, from Python and from the command. Only the first rank writes, and has a result."""
    folder, record = Path(settings.out).expanduser() if settings.out else None, record_of(settings.nested())
    with (
        claimed(folder, record, settings.resume, _other_outputs(settings))
        if folder and not ranks.index
        else nullcontext() as earlier
    ):
        from manyheads.pipeline.result import RunContext
        from manyheads.pipeline.train import train_model

        result = train_model(settings, RunContext(folder, ranks, report), record, earlier or repeated)
        if result and folder:
            _write(result, folder)
    return result


def _other_outputs(settings: TrainSettings) -> list[str]:
    if settings.fit.kind != "exact":
        return ["checkpoints", "logs"]
    return ["logs"] if (settings.trainer.logger or {}).get("_target_") else []


def _write(result: "Trained", folder: Path) -> None:
    """The model comes first, as the costliest to lose. metrics.json comes last, and marks the run as finished."""
    from manyheads.report.page import run_page

    if (folder / MODEL).is_dir():  # of the run that is being resumed
        shutil.rmtree(folder / MODEL)
    result.model.save(folder / MODEL)
    result.write_predictions(folder / PREDICTIONS)
    run_page(result).write(folder)
    write_json(folder / METRICS, result.metrics)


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

    Examples:
        >>> model = mh.train(torch.eye(2).repeat(20, 1), target=["ham", "spam"] * 20).model
        >>> figures = mh.evaluate(model, torch.eye(2).repeat(2, 1), ["ham", "spam", "ham", "ham"])
        >>> figures["accuracy"], [round(end, 2) for end in figures["intervals"]["accuracy"]]
        (0.75, [0.3, 0.95])
    """
    if target is None and isinstance(data, tuple) and len(data) == 2:
        data, target = data
    given = {"model": model, "input": data, "target": target, "out": out}
    chosen = EvaluateSettings.of(given | settings)
    result = execute_evaluation(chosen, lines(chosen.progress))
    drifts = result.metrics["test"].get("moved_columns", {})
    drifted = " ".join([f"{name!r} has drifted from training: {how}." for name, how in drifts.items()][:10])
    for warning in (*result.warnings, *([DataWarning(drifted)] if drifted else [])):
        warnings.warn(warning, stacklevel=2)
    return result.metrics["test"]


def execute_evaluation(settings: EvaluateSettings, report: Reporter) -> "Result":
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
    from manyheads.report.page import run_page

    with locked(folder := Path(settings.out).expanduser()):
        check_free(folder, resume=False)
        if (folder / RECORD).exists():
            raise InputError(f"{folder} holds a run. Give a new folder with out=.")
        with table_writer(folder / PREDICTIONS) as write:
            result = evaluate_model(model, settings, report, write)
        run_page(result).write(folder)
        write_json(folder / METRICS, result.metrics)
    return result
