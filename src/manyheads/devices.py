"""What differs between devices: float64, uploads, and the precision of float32 products."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor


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
    """Of float32 products: "ieee", or "tf32" where the device has it."""
    backends: list[Any] = [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]  # type: ignore[attr-defined]
    restored = []
    for backend in backends:
        before = backend.fp32_precision
        # Reading gives an inherited setting as if it were the backend's own. Written back, it would inherit no more.
        backend.fp32_precision = "none"
        restored.append("none" if backend.fp32_precision == before else before)
    backends[0].fp32_precision, backends[1].fp32_precision = precision, "ieee"
    try:
        yield
    finally:
        for backend, setting in zip(backends, restored, strict=True):
            backend.fp32_precision = setting
