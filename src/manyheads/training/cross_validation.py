"""Cross-validation under gradient training. A copy of the model for each fold trains beside it, in step. So one loop
and one checkpoint serve all, and after each epoch every row is scored by a copy that has never learnt from it."""

import copy
from typing import Any

from torch import Tensor, nn

from manyheads._utils.batches import embedded_by
from manyheads._utils.matrix import take_rows
from manyheads._utils.modes import evaluating
from manyheads.heads import Head
from manyheads.training.module import ClassifierModule

_COPIES = "copies."


class _Copy(nn.Module):
    def __init__(self, head: Head, backbone: nn.Module | None) -> None:
        super().__init__()
        self.head, self.backbone = copy.deepcopy((head, backbone))

    def embed(self, features: Tensor) -> Tensor:
        return embedded_by(self.backbone, features)


class CrossValidatedModule(ClassifierModule):
    """The last part of a batch is each row's fold."""

    def __init__(self, head: Head, backbone: nn.Module | None, folds: int, **settings: Any) -> None:
        super().__init__(head, backbone, **settings)
        self.copies: Any = nn.ModuleList(_Copy(head, backbone) for _ in range(folds))

    def training_step(self, batch: Any, index: int) -> Tensor:
        *rows, folds = batch
        total = super().training_step(rows, index)
        for fold, one in enumerate(self.copies):
            total = total + self._loss_of_a_copy(one, rows, folds != fold) + self._penalty(one.head)
        return total

    def validation_step(self, batch: Any, index: int, dataloader_idx: int = 0) -> Any:
        *rows, folds = batch
        for fold, one in enumerate(self.copies):
            own = [take_rows(part, (folds == fold).nonzero()[:, 0]) for part in rows]
            if len(own[1]) or self.trainer.world_size > 1:  # a rank must report, even if it has no rows
                self._measure("val", dataloader_idx, one.head, one.embed(own[0]), own)

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        """Each model by its own norm, as if it trained alone."""
        if not gradient_clip_val or gradient_clip_algorithm == "value":
            super().configure_gradient_clipping(optimizer, gradient_clip_val, gradient_clip_algorithm)
            return
        for one in (nn.ModuleList(filter(None, (self.head, self.backbone))), *self.copies):
            nn.utils.clip_grad_norm_(one.parameters(), gradient_clip_val)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """The copies lie apart, so that the checkpoint also opens as a `ClassifierModule`."""
        super().on_save_checkpoint(checkpoint)
        state = checkpoint["state_dict"]
        checkpoint["copies"] = {name: state.pop(name) for name in list(state) if name.startswith(_COPIES)}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        checkpoint["state_dict"].update(checkpoint["copies"])

    def _loss_of_a_copy(self, one: _Copy, rows: list[Tensor], is_own: Tensor) -> Tensor:
        """It sees only its own rows, since BatchNorm learns from any. Of fewer than two, that can make no statistics,
        and DDP needs a gradient even of none. It then takes the whole batch in evaluation mode, and counts its own."""
        if is_own.sum() > 1:
            own = [take_rows(part, is_own.nonzero()[:, 0]) for part in rows]
            return self._loss(one.head, one.embed(own[0]), own[1], self._options(own))
        options = self._options(rows)
        options = options | {"sample_weight": is_own * options.get("sample_weight", 1.0)}
        with evaluating(one):
            return self._loss(one.head, one.embed(rows[0]), rows[1], options)
