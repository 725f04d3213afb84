"""What differs between devices: float64, uploads, the precision of float32 products, and checks of values that must
neither wait for a GPU nor break `torch.compile`, `torch.export` or `torch.func`."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from manyheads.errors import InputError

_LOCK = threading.Lock()
_requests: dict[int, list[str]] = {}  # the precisions that each thread has asked for, the innermost last
_found: list[str] = []
# Whether `vmap`, `grad` or another transform of `torch.func` is running.
in_transform = torch._C._are_functorch_transforms_active


def float64_device(device: torch.device) -> torch.device:
    """Where this device's work in float64 is done. Apple's MPS has none, and shares its memory with the CPU."""
    return torch.device("cpu") if device.type == "mps" else device


def as_float64(tensor: Tensor) -> Tensor:
    """In float64, on the nearest device that has it."""
    return tensor.to(float64_device(tensor.device)).double()


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """On the device, and in float32 if it has no float64."""
    narrow = tensor.dtype == torch.float64 and device.type == "mps"
    return (tensor.float() if narrow else tensor).to(device)


def uploaded(block: Tensor, device: torch.device) -> Tensor:
    """One of many blocks on its way to the device. Through pinned memory, the host can prepare the next while a GPU
    is still busy with this one. torch's allocator reuses each buffer once its copy has ended."""
    if device.type == "cuda" and block.is_cpu and block.layout == torch.strided and torch.cuda.is_available():
        return torch.empty_like(block, pin_memory=True).copy_(block).to(device, non_blocking=True)
    return block.to(device)


@contextmanager
def matmul_precision(precision: str) -> Iterator[None]:
    """Of float32 products: "ieee", or "tf32" where the device has it.

    torch has one setting for the whole process. So TF32 is on only while every thread that has asked allows it, and the
    last to leave restores what the first one found.
    """
    thread = threading.get_ident()
    with _LOCK:
        if not _requests:
            _found[:] = map(_own_setting, _backends())
        _requests.setdefault(thread, []).append(precision)
        _apply_requests()
    try:
        yield
    finally:
        with _LOCK:
            _requests[thread].pop()
            if not _requests[thread]:
                del _requests[thread]
            _apply_requests()


def _apply_requests() -> None:
    of_cuda = "tf32" if all(nested[-1] == "tf32" for nested in _requests.values()) else "ieee"
    for backend, setting in zip(_backends(), [of_cuda, "ieee"] if _requests else _found, strict=True):
        backend.fp32_precision = setting


def _backends() -> list[Any]:
    return [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]  # type: ignore[attr-defined]


def _own_setting(backend: Any) -> str:
    """Reading gives an inherited setting as if it were the backend's own. Written back, it would inherit no more."""
    setting, backend.fp32_precision = backend.fp32_precision, "none"
    return "none" if backend.fp32_precision == setting else setting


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
