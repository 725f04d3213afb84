"""What differs between devices: float64, uploads, and the precision of float32 products."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

_LOCK = threading.Lock()
_requests: dict[int, list[str]] = {}  # the precisions that each thread has asked for, the innermost last
_found: list[str] = []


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
