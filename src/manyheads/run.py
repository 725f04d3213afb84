"""`mh.train`, and the run that it returns. The pipeline and the report are imported only once they are needed."""

import html
import shutil
import warnings
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from manyheads._utils.progress import Reporter, lines
from manyheads._utils.ranks import Ranks
from manyheads.errors import DataWarning, InputError
from manyheads.heads.calibrated import saved_values
from manyheads.model import Model
from manyheads.pipeline.folder import METRICS, MODEL, PREDICTIONS, Record, claimed, record_of, write_json
from manyheads.pipeline.keywords import keywords_help, settings_from
from manyheads.pipeline.settings import TrainSettings

if TYPE_CHECKING:
    from manyheads.pipeline.result import Trained


class Run:
    """What `train` made. It prints as the summary, and shows as the report in a notebook.

    If you set another threshold or calibration on its model, the metrics, the predictions and the report follow.

    Example:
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

        Example:
            >>> mh.train(torch.eye(3).repeat(20, 1), target=[0, 1, 2] * 20).model.classes
            [0, 1, 2]
        """
        return self._result.model

    @property
    def metrics(self) -> dict[str, Any]:
        """The content of metrics.json.

        Example:
            >>> mh.train(torch.eye(3).repeat(20, 1), target=[0, 1, 2] * 20).metrics["test"]["accuracy"]
            1.0
        """
        return self._current().metrics

    @property
    def predictions(self) -> Any:
        """A DataFrame under the input's index, with each row that was scored by a fit that did not see it: its
        `split`, `label` and `prediction`, and `p_label`, the probability that was given to the label.

        Example:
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

        Example:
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
        from manyheads.report.run_page import run_page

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
        settings: The keywords below. A group takes a dict, as in
            `fit={"kind": "sgd", "patience": 3}` and `trainer={"max_epochs": 5}`.

    Returns:
        A `Run`. What its summary warns of is also raised as a warning.

    Example:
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
    result = execute(chosen, lines(chosen.progress), Ranks())
    assert result is not None
    verdict = [DataWarning(result.metrics["verdict"])] if result.metrics["verdict"] else []
    for warning in (*verdict, *result.warnings):
        warnings.warn(warning, stacklevel=2)
    return Run(result)


train.__doc__ = (train.__doc__ or "").replace("\n    Returns:", f"\n{keywords_help()}\n    Returns:")


def execute(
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
    from manyheads.report.run_page import run_page

    if (folder / MODEL).is_dir():  # of the run that is being resumed
        shutil.rmtree(folder / MODEL)
    result.model.save(folder / MODEL)
    result.write_predictions(folder / PREDICTIONS)
    run_page(result).write(folder)
    write_json(folder / METRICS, result.metrics)
