"""Labels under the focal loss (Lin et al. 2017), and under its asymmetric form (Ben-Baruch et al. 2021)."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from manyheads.errors import InputError
from manyheads.heads.linear import checked_not_negative
from manyheads.heads.multi_label import MultiLabelHead
from manyheads.losses.rules import BinaryCrossEntropy
from manyheads.losses.targets import TargetReader
from manyheads.losses.tasks import LabelTask, Task


@dataclass(frozen=True)
class AsymmetricLoss:
    """−pos_weight·y·(1 − p)^γ₊·log p − (1 − y)·q^γ₋·log(1 − q), with p = σ(s) and q = max(p − clip, 0)."""

    gamma_pos: float
    gamma_neg: float
    clip: float
    smoothing: float = 0.0
    pos_weight: Tensor | None = None
    coupled: ClassVar[bool] = False

    def pointwise(self, scores: Tensor, target: Tensor) -> Tensor:
        high, low = BinaryCrossEntropy(self.smoothing, pos_weight=self.pos_weight, crisp=False).sides(target.to(scores))
        log_yes, log_no = functional.logsigmoid(scores), functional.logsigmoid(-scores)
        # The powers go by way of logarithms, so that a γ below 1 has a finite gradient at p = 0.
        present = (self.gamma_pos * log_no).exp() * log_yes
        if self.clip:
            shifted = (scores.sigmoid() - self.clip).clamp(min=torch.finfo(scores.dtype).eps)  # which has a logarithm
            log_yes, log_no = shifted.log(), (-shifted).log1p()
        return -high * present - low * (self.gamma_neg * log_yes).exp() * log_no


class AsymmetricHead(MultiLabelHead):
    """A `MultiLabelHead` that trains on the asymmetric loss, by gradient steps. Calibrate it and tune its thresholds.

    Args:
        in_features, num_classes, bias, device, dtype, options: As in `MultiLabelHead`.
        gamma_pos, gamma_neg: The focal powers of the labels that are present, and of those that are absent.
        clip: An absent label costs nothing below this probability.

    Examples:
        >>> mh.AsymmetricHead(16, 3).loss(torch.randn(2, 16), torch.tensor([[1, 0, 1], [0, 0, 0]])).backward()
    """

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        gamma_pos: float = 0.0,
        gamma_neg: float = 4.0,
        clip: float = 0.05,
        **options: Any,
    ) -> None:
        super().__init__(in_features, num_classes, bias, device, dtype, **options)
        if checked_not_negative(clip, "clip") >= 1:
            raise InputError(f"clip is {clip}; give a probability below 1.")
        self.gamma_pos = checked_not_negative(gamma_pos, "gamma_pos")
        self.gamma_neg = checked_not_negative(gamma_neg, "gamma_neg")
        self.clip = clip

    def read_target(self, target: Any, reader: TargetReader) -> Task:
        table, weight, _ = reader.labels(target)
        loss = AsymmetricLoss(self.gamma_pos, self.gamma_neg, self.clip, reader.smoothing(), reader.pos_weight())
        return LabelTask(loss, table, weight, self.num_classes)

    def settings(self) -> dict[str, Any]:
        return {"gamma_pos": self.gamma_pos, "gamma_neg": self.gamma_neg, "clip": self.clip}


class FocalHead(MultiLabelHead):
    """A `MultiLabelHead` that trains on the focal loss, by gradient steps. Calibrate it and tune its thresholds.

    Args:
        in_features, num_classes, bias, device, dtype, options: As in `MultiLabelHead`.
        gamma: Each term is multiplied by its probability of error to this power. 0 gives binary cross-entropy.

    Examples:
        >>> mh.FocalHead(16, 3, gamma=2).loss(torch.randn(2, 16), torch.tensor([[1, 0, 1], [0, 0, 0]])).backward()
    """

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        gamma: float = 2.0,
        **options: Any,
    ) -> None:
        super().__init__(in_features, num_classes, bias, device, dtype, **options)
        self.gamma = checked_not_negative(gamma, "gamma")

    def read_target(self, target: Any, reader: TargetReader) -> Task:
        table, weight, _ = reader.labels(target)
        loss = AsymmetricLoss(self.gamma, self.gamma, 0, reader.smoothing(), reader.pos_weight())  # with no asymmetry
        return LabelTask(loss, table, weight, self.num_classes)

    def settings(self) -> dict[str, Any]:
        return {"gamma": self.gamma}
