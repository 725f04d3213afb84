"""What the heads that pick one class for each row share."""

import math
from abc import abstractmethod

import torch
from torch import Tensor

from manyheads.errors import InputError
from manyheads.heads.base import Head
from manyheads.losses.targets import can_inspect

_WITNESS_WEIGHTS = 256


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
        return super().fitted_shapes() | {"cutoffs": (self.num_classes,), "witness": (4, _WITNESS_WEIGHTS)}

    def forget_decisions(self) -> None:
        self.cutoffs.fill_(math.nan)
        self.witness.zero_()

    def _digest(self) -> Tensor:
        """Evenly spaced entries of everything that the probabilities depend on."""
        bias = self.prior_shift if self.bias is None else self.bias
        parts = [tensor.detach().reshape(-1) for tensor in (self.weight, bias, self.temperature, self.prior_shift)]
        steps = torch.arange(_WITNESS_WEIGHTS, device=self.weight.device)
        return torch.stack([part[steps * (len(part) - 1) // steps[-1]].to(self.witness.dtype) for part in parts])

    def _changed(self) -> bool:
        """Catch training loops and edits that the head is not told of. A cast to bfloat16 moves it by under 1%."""
        return bool(((self._digest() - self.witness).norm(dim=1) > 0.01 * self.witness.norm(dim=1)).any())
