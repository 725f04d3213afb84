"""An accelerator for a CPU build of torch: inside `with PretendDevice("cuda"):`, tensors can be put on that device.

The arithmetic is the CPU's. A flag on a tensor's storage says that it lies on the device, so the package takes its
device branches. What a real device would refuse raises: operands from both sides, `.numpy()`, a generator of the other
side, a kernel that is not deterministic where that is asked for, and on MPS, float64. Launches, waits and uploaded
bytes are counted. Real kernels, streams, autocast and time are not.
"""

from contextlib import ExitStack
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._device import _device_constructors
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")  # whose indices may lie on the host
_WAITING = ("_local_scalar_dense", "nonzero", "masked_select", "equal", "allclose", "_linalg_check_errors")
_NO_LAUNCH = ("_local_scalar_dense", "_unsafe_view", "lift_fresh")


class PretendDevice(ExitStack):
    def __init__(self, kind, is_default=False):
        """`is_default` stands for `torch.set_default_device(kind)`."""
        super().__init__()
        self.device, self.is_default = torch.device(kind, 0), is_default
        self.launches = self.uploaded_bytes = self.waits = 0
        self.creates_here = self.is_copying = False

    def __enter__(self):
        surface, run_backward = _Surface(self), torch.autograd._engine_run_backward

        def backward(*args, **kwargs):  # in which the Python code of an autograd.Function must see the device too
            with surface:
                return run_backward(*args, **kwargs)

        self.enter_context(mock.patch("torch.autograd._engine_run_backward", backward))
        self.enter_context(mock.patch("torch.Generator", _Generator))
        self.enter_context(_Kernels(self))
        self.enter_context(surface)
        return self

    def copy(self, tensor, dtype, to_device):
        self.is_copying, self.waits = True, self.waits + 1
        try:
            result = tensor.to(dtype or tensor.dtype, copy=True)
        finally:
            self.is_copying = False
        if to_device:
            self.claim(result)
            self.uploaded_bytes += sum(storage.nbytes() for storage in _storages(result))
        return result

    def claim(self, results):
        for tensor in _tensors(results):
            if self.device.type == "mps" and tensor.dtype == torch.float64:
                raise TypeError("MPS has no float64")
            for storage in _storages(tensor):
                storage.is_pretended = True


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        generator.pretended = torch.device(device)
        return generator

    @property
    def device(self):
        return self.pretended


class _Surface(TorchFunctionMode):
    """Where Python code names a device, or asks for one."""

    def __init__(self, pretend):
        super().__init__()
        self.pretend = pretend

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if name == "__get__":
            return self._attribute(function, args[0])
        if name in ("device", "_parse_to"):
            return function(*args, **kwargs)
        if name in ("to", "cpu", "cuda") and isinstance(args[0], torch.Tensor):
            return self._move(name, *args, **kwargs)
        here = any(map(_is_here, _tensors((args, kwargs))))
        if here and name in ("numpy", "__array__") and not kwargs.get("force"):
            raise TypeError("a tensor on the device has no NumPy view")
        if self.pretend.is_default and kwargs.get("device") is None and function in _device_constructors():
            kwargs["device"] = self.pretend.device
        is_placed = kwargs.get("device") is not None
        if is_placed and (here := torch.device(kwargs["device"]).type == self.pretend.device.type):
            kwargs["device"] = "cpu"
        if kwargs.get("generator") is not None and (kwargs["generator"].device.type != "cpu") != here:
            raise RuntimeError("the generator is of another device than the tensor")
        before, self.pretend.creates_here = self.pretend.creates_here, here
        try:
            result = function(*args, **kwargs)
        finally:
            self.pretend.creates_here = before
        if is_placed and isinstance(result, torch.Tensor) and not result.is_meta and _is_here(result) != here:
            return self.pretend.copy(result, None, here)
        return result

    def _attribute(self, getter, tensor):
        name, device = getattr(getter.__self__, "__name__", ""), self.pretend.device
        answers = {"device": device, "is_cpu": False, "is_cuda": device.type == "cuda", "is_mps": device.type == "mps"}
        return answers[name] if name in answers and _is_here(tensor) else getter(tensor)

    def _move(self, name, tensor, *args, copy=False, **kwargs):
        if name != "to":
            device, dtype = torch.device(name), None
        elif args and isinstance(args[0], torch.Tensor):
            device, dtype = self.pretend.device if _is_here(args[0]) else args[0].device, args[0].dtype
        else:
            device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
        if device is not None and device.type == "meta":
            return tensor.to(device, dtype)
        if device is None or (device.type != "cpu") == _is_here(tensor):
            return tensor.to(dtype=dtype, copy=copy)
        return self.pretend.copy(tensor, dtype, to_device=device.type != "cpu")


class _Kernels(TorchDispatchMode):
    """Checks the operands of each kernel, and puts its results where they lie."""

    def __init__(self, pretend):
        super().__init__()
        self.pretend = pretend

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        pretend, name, kwargs = self.pretend, function.overloadpacket.__name__, kwargs or {}
        with torch._C.DisableTorchFunction():
            operands = _tensors((args, kwargs))
            is_new = pretend.creates_here and (not operands or name == "lift_fresh")
            if pretend.is_copying or not (is_new or any(map(_is_here, operands))):
                return function(*args, **kwargs)
            pretend.launches += not (function.is_view or "empty" in name or name in _NO_LAUNCH)
            is_masked = name in _INDEXING and any(one.dtype == torch.bool for one in _tensors(args[1]))
            pretend.waits += is_masked or name in _WAITING
            if torch.are_deterministic_algorithms_enabled() and _is_not_deterministic(name, args):
                raise RuntimeError(f"{name} has no deterministic kernel on CUDA")
            if name == "copy_":
                return function(*args, **kwargs)
            if not is_new:
                _check_operands(name, args, kwargs)
            result = function(*args, **kwargs)
            pretend.claim(result)
            return result


def _is_not_deterministic(name, args):
    if name in ("median", "nanmedian", "bincount"):  # along an axis, or with weights
        return len(args) > 1 and args[1] is not None
    return name in ("kthvalue", "histc", "put_", "nll_loss2d_forward")


def _check_operands(name, args, kwargs):
    """A single number may come from the host, unless it is written to."""
    is_indexing = name in _INDEXING
    written = args[0] if is_indexing or name.endswith("_") else kwargs.get("out")
    for operand in _tensors((args[0], args[2:]) if is_indexing else (args, kwargs)):
        if not _is_here(operand) and (operand.ndim or operand is written):
            raise RuntimeError(f"{name} has operands on the device and on the host")


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _is_here(tensor):
    return getattr(_storages(tensor)[0], "is_pretended", False)


def _storages(tensor):
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        if tensor.layout == torch.strided:
            parts = [tensor]
        elif tensor.layout == torch.sparse_coo:
            parts = [tensor._values(), tensor._indices()]
        elif tensor.layout == torch.sparse_csr:
            parts = [tensor.detach().values(), tensor.crow_indices(), tensor.col_indices()]
        else:
            parts = [tensor.detach().values(), tensor.ccol_indices(), tensor.row_indices()]
        return [part.untyped_storage() for part in parts]
