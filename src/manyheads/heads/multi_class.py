"""What the heads that pick one class for each row share."""

import math
from abc import abstractmethod

import torch
from torch import Tensor

from manyheads.errors import InputError
from manyheads.heads.base import Head
from manyheads.losses.targets import can_inspect


class MultiClassHead(Head):
    """A head whose probabilities sum to 1, and which can give prediction sets."""

    multilabel = False
    cutoffs: Tensor  # (K,), the least log-probability that puts a class in the prediction set; NaN if unset
    witness: Tensor  # a digest of the head as it was when the cut-offs were set

    @abstractmethod
    def evidence(self, tempered: Tensor) -> Tensor:
        """(..., K): log-probabilities, up to a constant, from scores that are already divided by the temperature."""

    def preference(self, scores: Tensor) -> Tensor:
        """(..., K): the prediction is the first class at which this is largest."""
        return self.log_probabilities(scores)

    def log_probabilities(self, scores: Tensor, temperature: float | None = None) -> Tensor:
        return (self.evidence(self.tempered(scores, temperature)) + self.prior_shift).log_softmax(-1)

    def log_losses(self, scores: Tensor, target: Tensor, temperature: float | None = None) -> Tensor:
        log_probs = self.log_probabilities(scores, temperature)
        if target.is_floating_point():
            return -(log_probs * target).sum(-1, keepdim=True)
        return -log_probs.gather(-1, target[:, None])

    def decide(self, scores: Tensor) -> Tensor:
        return self.preference(scores).argmax(-1)

    def predict_set(self, features: Tensor) -> Tensor:
        """Booleans (..., K): the classes that hold the true one as often as `conformalize` was asked."""
        if can_inspect(self.cutoffs):
            if not self.has_sets:
                raise InputError(
                    "this head has no conformal cut-off; call mh.conformalize after fitting and calibrating."
                )
            if self._changed():
                raise InputError(
                    "this head has changed since its conformal cut-off was set; call mh.conformalize again."
                )
        return self.read(features, self.sets)

    def sets(self, scores: Tensor) -> Tensor:
        return ~(self.log_probabilities(scores) < self.cutoffs)

    @property
    def has_sets(self) -> bool:
        return not self.cutoffs.isnan().any()

    def set_cutoffs(self, cutoffs: Tensor) -> None:
        self.cutoffs.copy_(cutoffs)
        self.witness.copy_(self._digest())

    def fitted_shapes(self) -> dict[str, tuple[int, ...]]:
        digest = 2 * self.num_scores + self.num_classes + 1
        return super().fitted_shapes() | {"cutoffs": (self.num_classes,), "witness": (digest,)}

    def forget_decisions(self) -> None:
        self.cutoffs.fill_(math.nan)
        self.witness.zero_()

    def _digest(self) -> Tensor:
        """All that the probabilities depend on, with each score's weights summed under a fixed pattern of signs."""
        weight = self.weight.detach()
        signs = 1 - 2 * (torch.arange(self.in_features, device=weight.device) ** 2 % 1009 % 2)
        sums = weight @ signs.to(weight.dtype)
        bias = torch.zeros_like(sums) if self.bias is None else self.bias.detach()
        return torch.cat(
            [part.to(self.witness.dtype) for part in (sums, bias, self.prior_shift, self.temperature[None])]
        )

    def _changed(self) -> bool:
        """Catch training loops and edits that the head is not told of, but let a cast to bfloat16 pass."""
        slack = 0.02 * self.witness.abs() + 1e-6
        slack[: self.num_scores] += 0.02 * self.weight.detach().norm(dim=1)
        return bool(((self._digest() - self.witness).abs() > slack).any())
