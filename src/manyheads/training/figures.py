"""Sending a confusion matrix to those of Lightning's loggers that take figures. Each has a method of its own."""

from collections.abc import Callable, Sequence
from typing import Any

from lightning.pytorch import Trainer, loggers

Sender = Callable[[Any, str, Any, int], Any]  # of the logger, the figure's name, the figure and the step
_SENDERS: dict[type, Sender] = {
    loggers.TensorBoardLogger: lambda logger, name, figure, step: logger.experiment.add_figure(
        name, figure, step, False
    ),
    loggers.WandbLogger: lambda logger, name, figure, step: logger.log_image(name, [figure], step),
    loggers.CometLogger: lambda logger, name, figure, step: logger.experiment.log_figure(name, figure, step=step),
    loggers.MLFlowLogger: lambda logger, name, figure, step: logger.experiment.log_figure(
        logger.run_id, figure, f"{name}/step_{step}.png"
    ),
}


def log_confusion_matrix(trainer: Trainer, name: str, matrix: list[Any], classes: Sequence[Any] | None) -> None:
    takers = [(one, send) for one in trainer.loggers for kind, send in _SENDERS.items() if isinstance(one, kind)]
    if not takers or not trainer.is_global_zero:
        return
    from manyheads.plots.measured import confusion_figure  # matplotlib is slow to import
    from manyheads.plots.style import styled

    with styled():
        names = range(len(matrix)) if classes is None else classes
        figure = confusion_figure(matrix, [str(one) for one in names])
        for logger, send in takers:
            send(logger, name, figure, trainer.global_step)
