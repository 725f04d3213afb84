"""What all heads share: the affine map, the loss, and the buffers that are fitted after the weights."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, Literal, NamedTuple, Self, Unpack

import torch
from torch import Tensor, nn

from manyheads.errors import InputError
from manyheads.losses.affine import affine
from manyheads.losses.bounded import bounded_loss, weighted
from manyheads.losses.targets import LossOptions, TargetReader, can_inspect
from manyheads.losses.tasks import EVERY, Task
from manyheads.matrix import as_csr, as_tensor, check_finite, is_sparse, take_rows
from manyheads.memory import at_least_float32, rows_within, score_budget, slices, widened

# The bias of a score that has no finite best value, such as that of a class with no rows. It is exact in every type.
PINNED_SCORE = 8192.0


class TopK(NamedTuple):
    probabilities: Tensor
    indices: Tensor


class Head(nn.Module, ABC):
    """An affine map from D features to M scores, laid out as in `nn.Linear`, that stand for K classes or labels.

    A subclass says how a target is laid against the scores (`read_target`) and how scores are read
    (`log_probabilities`, `decide`). `memory_budget` is the most bytes of scores that `loss` and the predictions
    hold at once: by default 128 MiB on a CPU and 1 GiB on a GPU.
    """

    multilabel: ClassVar[bool]
    bias: nn.Parameter | None
    temperature: Tensor  # divides the scores before they become probabilities
    priors: Tensor  # (K,), the class frequencies that the weights were fitted under; NaN if unknown
    prior_shift: Tensor  # (K,), what moves the head from `priors` to other priors

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        memory_budget: int | None = None,
    ) -> None:
        super().__init__()
        fewest = 1 if self.multilabel else 2
        if in_features < 1 or num_classes < fewest:
            raise InputError(
                f"a head needs at least 1 feature and {fewest} classes; got {in_features} and {num_classes}."
            )
        self.in_features, self.num_classes, self.memory_budget = in_features, num_classes, memory_budget
        self.num_scores = self.count_scores(num_classes)
        self.weight = nn.Parameter(torch.empty(self.num_scores, in_features, device=device, dtype=dtype))
        self.register_parameter("bias", nn.Parameter(self.weight.new_empty(self.num_scores)) if bias else None)
        for name, shape in self.fitted_shapes().items():
            self.register_buffer(name, self.weight.new_empty(shape, dtype=at_least_float32(self.weight.dtype)))
        self.reset_parameters()

    @classmethod
    def from_linear(cls, linear: nn.Linear, **options: Any) -> Self:
        """A head that shares the weight and bias of `linear`, so any tie to an embedding holds."""
        scores, in_features = linear.weight.shape
        head = cls(in_features, cls.count_classes(scores), False, "meta", linear.weight.dtype, **options)
        head.weight = nn.Parameter(head.weight.new_empty(0))
        head.to_empty(device=linear.weight.device)
        head.weight, head.bias = linear.weight, linear.bias  # type: ignore[assignment]
        head.forget_fitted()
        return head

    # What a subclass defines.

    @abstractmethod
    def read_target(self, target: Any, reader: TargetReader) -> Task:
        """Lay the target against the scores."""

    @abstractmethod
    def log_probabilities(self, scores: Tensor, temperature: float | None = None) -> Tensor:
        """(..., K) from raw scores, at the head's priors, and at its temperature unless another is given."""

    @abstractmethod
    def log_losses(self, scores: Tensor, target: Tensor, temperature: float | None = None) -> Tensor:
        """−log of the probability given to the truth: (n, 1) for classes, (n, K) for labels."""

    @abstractmethod
    def decide(self, scores: Tensor) -> Tensor:
        """The prediction for raw scores."""

    @staticmethod
    def count_scores(num_classes: int) -> int:
        return num_classes

    @staticmethod
    def count_classes(num_scores: int) -> int:
        return num_scores

    def claims(self, scores: Tensor) -> Tensor | None:
        """(..., K) booleans, if each class has a yes-or-no model of its own: which of them say yes."""
        return None

    def templates(self) -> Tensor:
        """(K, D): the weights that speak for each class."""
        return self.weight.detach()

    def settings(self) -> dict[str, Any]:
        """The subclass's own constructor arguments, to be saved with the weights."""
        return {}

    def fitted_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"temperature": (), "priors": (self.num_classes,), "prior_shift": (self.num_classes,)}

    def forget_decisions(self) -> None:
        """Drop what was fitted to the probabilities, because they are about to change."""

    @property
    def reading_bytes(self) -> int:
        """The working memory that one row takes on its way from features to probabilities."""
        return 4 * self.num_scores * self.temperature.itemsize

    # Scores and losses.

    def forward(self, features: Tensor) -> Tensor:
        """Raw scores (..., M) for features (..., D)."""
        return affine(self._checked(features), self.weight, self.bias)

    def task(self, target: Any, shape: tuple[int, ...], **options: Unpack[LossOptions]) -> Task:
        """Check a target for rows of leading shape `shape`, and lay it against the scores."""
        return self.read_target(target, TargetReader(tuple(shape), self.num_classes, self.weight.device, options))

    def loss(
        self,
        features: Tensor,
        target: Any,
        reduction: Literal["mean", "sum", "none"] = "mean",
        *,
        denominator: Tensor | float | None = None,
        **options: Unpack[LossOptions],
    ) -> Tensor:
        """The training loss, in float32 at least. It ignores the temperature, and holds no penalty.

        The mean is Σ weight × loss over Σ weight, and 0 if no row counts. Give `denominator` to divide by the weight
        of a whole batch that is spread over several calls or processes. See `LossOptions` for the other options.
        """
        if reduction not in ("mean", "sum", "none"):
            raise InputError(f"reduction is {reduction!r}; choose 'mean', 'sum' or 'none'.")
        if denominator is not None and reduction != "mean":
            raise InputError(f"denominator has no meaning with reduction={reduction!r}; use reduction='mean'.")
        features = self._checked(features)
        rows = _flat(features)
        plain = self._takes_plain_route(rows.shape[0]) or rows.is_meta
        # A compiler that traced the bounded route would be free to keep all of its blocks.
        untraced: Any = torch.compiler.disable if torch.compiler.is_compiling() and not plain else lambda step: step
        task = untraced(self.task)(target, features.shape[:-1], **options)
        if plain:
            terms = task.rule.terms(widened(task.touched(self(rows))), task.wanted(EVERY))
            losses = weighted(terms.sum(-1), task.weight)
        else:
            losses = untraced(bounded_loss)(rows, self.weight, self.bias, task, self._budget, reduction != "none")
        if reduction == "none":
            return losses.reshape(features.shape[:-1])
        if reduction == "sum":
            return losses.sum()
        total = torch.as_tensor(task.weight.sum() if denominator is None else denominator).to(losses)
        return losses.sum() / total.masked_fill(total == 0, 1)

    # Predictions.

    def predict(self, features: Tensor) -> Tensor:
        """Class indices (...), or for a multi-label head booleans (..., K)."""
        return self.read(features, self.decide)

    def predict_proba(self, features: Tensor) -> Tensor:
        """Probabilities (..., K), calibrated if the head is."""
        return self.read(features, self.probabilities)

    def predict_top_k(self, features: Tensor, k: int) -> TopK:
        """The k most probable classes of each row, best first, with no N × K table."""
        if not 1 <= k <= self.num_classes:
            raise InputError(f"k is {k}; give a number from 1 to {self.num_classes}.")
        both = self.read(features, lambda scores: torch.stack([part.double() for part in self.top_k(scores, k)], -1))
        return TopK(both[..., 0].to(self.temperature.dtype), both[..., 1].long())

    def probabilities(self, scores: Tensor) -> Tensor:
        return self.log_probabilities(scores).exp()

    def top_k(self, scores: Tensor, k: int) -> TopK:
        log_probs = self.log_probabilities(scores)
        # `topk` breaks ties at random, so it only finds the cut, and the lowest indices fill the last places.
        cut = log_probs.topk(k).values[..., -1:]
        place = torch.arange(self.num_classes, 0, -1, device=scores.device, dtype=torch.int32)
        indices = (place * (log_probs >= cut) + self.num_classes * (log_probs > cut).int()).topk(k).indices
        best, order = log_probs.gather(-1, indices).sort(descending=True, stable=True)
        return TopK(best.exp(), indices.gather(-1, order))

    def read(self, features: Tensor, reading: Callable[[Tensor], Tensor]) -> Tensor:
        """`reading(self(features))` with no gradient, a block of rows at a time if the scores would pass the budget."""
        features = self._checked(features)
        if not can_inspect(features):
            return reading(self(features).detach())
        rows = _flat(features)
        runs = slices(rows.shape[0], self.block_rows) or [EVERY]
        parts = (reading(self._checked_scores(take_rows(rows, run), run)) for run in runs)
        whole = next(parts)
        if len(runs) > 1:
            first, whole = whole, whole.new_empty(rows.shape[0], *whole.shape[1:])
            whole[runs[0]] = first
            for run, part in zip(runs[1:], parts, strict=True):
                whole[run] = part
        return whole.reshape(features.shape[:-1] + whole.shape[1:])

    @property
    def block_rows(self) -> int:
        """How many rows can be scored and read at once."""
        return rows_within(self._budget, self.reading_bytes)

    def tempered(self, scores: Tensor, temperature: float | None = None) -> Tensor:
        return widened(scores) / (self.temperature if temperature is None else temperature)

    # State.

    def reset_parameters(self) -> None:
        """Draw the weights as `nn.Linear` does, and forget all that was fitted."""
        bound = 1 / math.sqrt(self.in_features)
        for parameter in self.parameters(recurse=False):
            nn.init.uniform_(parameter, -bound, bound)
        self.forget_fitted()

    def forget_fitted(self) -> None:
        """Drop the temperature, priors and decisions, because the weights are about to change."""
        self.temperature.fill_(1)
        self.priors.fill_(math.nan)
        self.prior_shift.zero_()
        self.forget_decisions()

    def extra_repr(self) -> str:
        shown = {"in_features": self.in_features, "num_classes": self.num_classes, "bias": self.bias is not None}
        return ", ".join(f"{name}={value!r}" for name, value in (shown | self.settings()).items())

    def __setattr__(self, name: str, value: Any) -> None:
        """Let `head.thresholds = 0.3` fill the buffer, which keeps its shape, type and device."""
        buffer = self.__dict__.get("_buffers", {}).get(name)
        if buffer is None or buffer.is_meta:
            super().__setattr__(name, value)
            return
        values = as_tensor(value, name).detach()
        if values.numel() != 1 and values.shape != buffer.shape:
            raise InputError(f"{name} has shape {tuple(buffer.shape)}; got values of shape {tuple(values.shape)}.")
        buffer.copy_(values.reshape(()) if values.numel() == 1 else values)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Move and cast as any module does, but keep the fitted buffers in float32 at least."""
        before = dict(self.named_buffers(recurse=False))
        super()._apply(fn, recurse)
        for name, after in self.named_buffers(recurse=False):
            if after.is_floating_point() and after.itemsize < 4:
                self._buffers[name] = before[name].to(after.device, torch.float32)
        return self

    @property
    def _budget(self) -> int:
        return score_budget(self.weight.device, self.memory_budget)

    def _takes_plain_route(self, rows: int) -> bool:
        # Autograd holds the scores, one table made from them, and a gradient.
        return 3 * rows * self.num_scores * self.temperature.itemsize <= self._budget

    def _checked(self, features: Any) -> Tensor:
        features = as_tensor(features, "features")
        if features.ndim == 0 or features.shape[-1] != self.in_features:
            raise InputError(
                f"features have shape {tuple(features.shape)}; this head reads {self.in_features} for each row."
            )
        return features

    def _checked_scores(self, features: Tensor, rows: slice) -> Tensor:
        with torch.no_grad():
            scores = self(features.to(self.weight.device))
        if not scores.sum().isfinite():
            check_finite(features.detach(), rows)
        return scores


def _flat(features: Tensor) -> Tensor:
    return as_csr(features) if is_sparse(features) else features.reshape(-1, features.shape[-1])
