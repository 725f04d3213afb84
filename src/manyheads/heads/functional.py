"""The losses of the heads, for a bare weight."""

from typing import Any, Unpack

from torch import Tensor, nn

from manyheads.errors import InputError
from manyheads.heads.base import Head
from manyheads.heads.linear import checked_positive
from manyheads.heads.multi_label import MultiLabelHead
from manyheads.heads.routes import Reduction
from manyheads.heads.softmax import SoftmaxHead
from manyheads.losses.targets import LossOptions


def linear_cross_entropy(
    features: Tensor,
    weight: Tensor,
    target: Any,
    bias: Tensor | None = None,
    *,
    logit_scale: float | Tensor | None = None,
    softcap: float | None = None,
    z_loss: float = 0.0,
    reduction: Reduction = "mean",
    denominator: Tensor | float | None = None,
    memory_budget: int | None = None,
    **options: Unpack[LossOptions],
) -> Tensor:
    """This plain expression and its gradients, with no more logits at once than `memory_budget` bytes:

        logits = softcap * tanh(logit_scale * linear(features, weight, bias) / softcap)
        loss = mean(cross_entropy(logits, target) + z_loss * logsumexp(logits) ** 2)

    Args:
        features: (..., D).
        weight, bias: (K, D) and (K,). They may be DTensors that are sharded over the classes.
        target: Class indices (...), or probabilities (..., K).
        logit_scale: A number, or a tensor of one number that may be learnt.
        softcap, memory_budget: As in `Head`.
        z_loss, reduction, denominator, options: As in `Head.loss`.

    Examples:
        >>> features, weight = torch.randn(2, 8, 16), torch.randn(1000, 16, requires_grad=True)
        >>> mh.linear_cross_entropy(features, weight, torch.randint(1000, (2, 8)), softcap=30, z_loss=1e-4).backward()
    """
    head = _Softmax(weight, bias, logit_scale, softcap, memory_budget)
    return head.loss(features, target, reduction, z_loss=z_loss, denominator=denominator, **options)


def linear_binary_cross_entropy(
    features: Tensor,
    weight: Tensor,
    target: Any,
    bias: Tensor | None = None,
    *,
    logit_scale: float | Tensor | None = None,
    softcap: float | None = None,
    reduction: Reduction = "mean",
    denominator: Tensor | float | None = None,
    memory_budget: int | None = None,
    **options: Unpack[LossOptions],
) -> Tensor:
    """Binary cross-entropy of `linear(features, weight, bias)`, summed over the labels and averaged over the rows.

    Args:
        target: (..., K) of 0 and 1 or of probabilities, dense or sparse; or `LabelIndices`.
        features, weight, bias, logit_scale, softcap, reduction, denominator, memory_budget, options: As in
            `linear_cross_entropy`.

    Examples:
        >>> features, weight = torch.randn(2, 16), torch.randn(1000, 16, requires_grad=True)
        >>> mh.linear_binary_cross_entropy(features, weight, mh.LabelIndices(torch.tensor([[7], [42]]))).backward()
    """
    head = _Sigmoids(weight, bias, logit_scale, softcap, memory_budget)
    return head.loss(features, target, reduction, denominator=denominator, **options)


class _Borrowing(Head):
    """A head around a caller's tensors. It has only what its loss reads, and is cheap to make for each call."""

    def __init__(self, weight: Any, bias: Any, logit_scale: Any, softcap: Any, memory_budget: int | None) -> None:
        if not (isinstance(weight, Tensor) and weight.ndim == 2 and weight.is_floating_point()):
            raise InputError(f"weight is {_described(weight)}; give floats (classes, features), as in nn.Linear.")
        if bias is not None and not (isinstance(bias, Tensor) and bias.shape == weight.shape[:1]):
            raise InputError(f"bias is {_described(bias)}; give one number for each of the {len(weight):,} classes.")
        if isinstance(logit_scale, Tensor) and logit_scale.numel() == 1:
            logit_scale = logit_scale.reshape(())
        elif logit_scale is not None:
            logit_scale = checked_positive(logit_scale, "logit_scale")
        super(nn.Linear, self).__init__()
        own: dict[str, Any] = {
            "_parameters": {"weight": weight, "bias": bias if bias is None else bias.to(weight.dtype)},
            "_out_features": weight.shape[0],
            "_in_features": weight.shape[1],
            "_logit_scale": logit_scale,
            "_softcap": None if softcap is None else checked_positive(softcap, "softcap"),
            "memory_budget": memory_budget,
        }
        for name, value in own.items():
            object.__setattr__(self, name, value)


class _Softmax(_Borrowing, SoftmaxHead):
    pass


class _Sigmoids(_Borrowing, MultiLabelHead):
    pass


def _described(value: Any) -> str:
    return f"{value.dtype} of shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
