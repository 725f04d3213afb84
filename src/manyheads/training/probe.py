"""How good a backbone's features are, told by an exact linear probe while somebody else's module trains."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Literal

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor, nn

from manyheads.errors import InputError
from manyheads.heads import SoftmaxHead
from manyheads.losses.targets import IGNORE_INDEX
from manyheads.model.embedding import embed
from manyheads.solver.fit import fit


class LinearProbe(Callback):
    """After an epoch, fits a softmax exactly on frozen features, and logs its accuracy as "probe_accuracy".

    Training goes on as it would have without: the modes and the random generators are put back. Each process probes
    on the loaders that it is given, and their accuracies are averaged.

    Args:
        train, test: Loaders as for `manyheads.embed`, with class indices. The probe is fitted on the first alone.
        backbone: The name of the submodule that gives the features, such as "encoder". By default, the whole module.
        l2: As in `manyheads.fit`. A number is quicker than the search.
        every_n_epochs: How often to probe.

    Examples:
        >>> from manyheads.training import LinearProbe
        >>> train, test = ([(torch.randn(50, 8), torch.arange(50) % 3)] for _ in range(2))
        >>> callbacks = [LinearProbe(train, test, backbone="encoder")]
    """

    def __init__(
        self,
        train: Iterable[Any],
        test: Iterable[Any],
        backbone: str = "",
        *,
        l2: float | Literal["auto"] = "auto",
        every_n_epochs: int = 1,
    ) -> None:
        if not (isinstance(every_n_epochs, int) and every_n_epochs > 0):
            raise InputError(f"every_n_epochs is {every_n_epochs!r}; give a whole number from 1.")
        if not isinstance(backbone, str):
            raise InputError(
                f"backbone is a {type(backbone).__name__}; give its name in your module, such as 'encoder'."
            )
        self._loaders, self._backbone, self._l2, self._every = (train, test), backbone, l2, every_n_epochs

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._backbone_in(module)  # so that a wrong name costs no epoch

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        if (trainer.current_epoch + 1) % self._every:
            return
        with isolate_rng(), _generators_put_back(self._loaders):
            with trainer.precision_plugin.forward_context():
                train, test = (embed(self._backbone_in(module), _converted(one, trainer)) for one in self._loaders)
            accuracy = self._accuracy(*train, *test, module.device)
        module.log("probe_accuracy", accuracy, prog_bar=True, sync_dist=trainer.world_size > 1)

    def _backbone_in(self, module: nn.Module) -> nn.Module:
        try:
            return module.get_submodule(self._backbone)
        except AttributeError:
            names = ", ".join(name for name, _ in module.named_children())
            raise InputError(f"the module has no part {self._backbone!r}; choose one of {names}.") from None

    def _accuracy(self, features: Tensor, target: Tensor, test: Tensor, labels: Tensor, device: torch.device) -> float:
        if target.is_floating_point() or target.shape != features.shape[:-1]:
            raise InputError(
                f"the probe got features {tuple(features.shape)} and {target.dtype} targets {tuple(target.shape)}; "
                "give it flat features, and one class index for each row."
            )
        head = SoftmaxHead(features.shape[-1], int(target.max()) + 1, device=device, dtype=torch.float32)
        fit(head, features, target, l2=self._l2, distributed=False)
        return float((head.predict(test).cpu() == labels)[labels != IGNORE_INDEX].float().mean())


@contextmanager
def _generators_put_back(loaders: Iterable[Any]) -> Iterator[None]:
    """Those that loaders shuffle with, which training may share."""
    owners = [one for loader in loaders for one in (loader, getattr(loader, "sampler", None))]
    states = [(own, own.get_state()) for one in owners if (own := getattr(one, "generator", None)) is not None]
    try:
        yield
    finally:
        for generator, state in states:
            generator.set_state(state)


def _converted(loader: Iterable[Any], trainer: Trainer) -> Iterable[Any]:
    """In the type that the Trainer's precision gives a batch."""
    return map(trainer.precision_plugin.convert_input, loader)
