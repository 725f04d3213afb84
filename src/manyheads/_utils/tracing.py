"""Checks on the values of tensors that also hold under `torch.compile`, `torch.export` and `torch.func`, and that need
not wait for a GPU."""

import torch
from torch import Tensor
from torch.compiler import is_compiling

from manyheads.errors import InputError

# Whether `vmap`, `grad` or another transform of `torch.func` is running.
in_transform = torch._C._are_functorch_transforms_active


def is_eager(gradient: Tensor | None = None) -> bool:
    """Whether each operator just runs: nothing is traced or transformed, and the `gradient` is no hidden batch."""
    if is_compiling() or in_transform() or torch.jit.is_tracing():
        return False
    return gradient is None or not torch._C._functorch.is_legacy_batchedtensor(gradient)


def has_values(tensor: Tensor) -> bool:
    """False while a graph is traced, and on the meta device."""
    return not (is_compiling() or tensor.is_meta)


def can_inspect(tensor: Tensor) -> bool:
    """Whether the values may steer Python code. Under `vmap` they may not, since each member has its own."""
    return not (is_compiling() or tensor.is_meta or in_transform())


def can_read(tensor: Tensor) -> bool:
    """Whether they can be inspected with no wait for CUDA, which would stall its queue and spoil a CUDA graph.
    TorchScript would keep whichever branch its example took."""
    return not (tensor.is_cuda or tensor.is_meta) and is_eager()


def lies_within(values: Tensor, low: float, high: float) -> bool:
    """Whether all are from `low` to `high`, in one pass. NaN is not."""
    if not values.numel():
        return True
    least, most = (values.detach() if values.requires_grad else values).aminmax()
    return low <= least.item() and most.item() <= high


def holds(condition: Tensor) -> bool:
    """Whether all of `condition` is true, for every member of a `vmap`."""
    return bool(torch.func.debug_unwrap(condition).all())


def require(condition: Tensor | bool, message: str, may_wait: bool = True) -> None:
    """Raise unless all of `condition` is true. A traced graph gets an assertion, which raises when the graph runs. So
    does a CUDA stream that must not be waited for."""
    if isinstance(condition, bool):
        if not condition:
            raise InputError(message)
    elif is_compiling():
        torch._assert_async(condition.all(), message)
    elif condition.is_cuda and not may_wait:
        torch._assert_async(torch.func.debug_unwrap(condition).all(), message)
    elif not condition.is_meta and not holds(condition):
        raise InputError(message)


def version_of(tensor: Tensor) -> int:
    """It rises with each change in place that torch sees. A tensor that was made in inference mode has none."""
    return 0 if tensor.is_inference() else tensor._version
