"""The `nn.Linear` in a head: its shape, its forward pass, and whether anything stands between that and its scores."""

import math
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as module_globals
from torch.nn.utils import parametrize

from manyheads._utils.matrix import as_tensor
from manyheads._utils.products import affine, product_dtype, soft_capped
from manyheads.errors import InputError

# torch.fx cannot trace their checks, and keeps each as one call.
torch.fx.wrap("affine")
torch.fx.wrap("checked_features")

# The submodule that gives the scores, in a head that `from_linear` put around an adapted layer.
WRAPPED = "wrapped_layer"
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


class HeadLinear(nn.Linear):
    """An `nn.Linear` that reads features of any type, dense or sparse, and whose shape follows its weight."""

    memory_budget: int | None
    # Private, so that they cannot change under a calibration, nor clash with what a subclass's own `forward` applies.
    _logit_scale: Any = None
    _softcap: float | None = None
    _fitted: dict[str, Tensor]  # see calibrated.py

    @property
    def in_features(self) -> int:
        """D, the number of features in a row.

        Examples:
            >>> mh.SoftmaxHead(16, 5).in_features
            16
        """
        return self._size(1, self._in_features)

    @in_features.setter
    def in_features(self, size: int) -> None:
        self._in_features = size

    @property
    def out_features(self) -> int:
        """M, the number of scores of a row.

        Examples:
            >>> mh.OneVsOneHead(16, 5).out_features
            10
        """
        return self._size(0, self._out_features)

    @out_features.setter
    def out_features(self, size: int) -> None:
        self._out_features = size

    def forward(self, features: Tensor) -> Tensor:
        """Raw scores (..., M) for features (..., D). Every loss and prediction is made from these.

        Examples:
            >>> mh.SoftmaxHead(16, 5)(torch.randn(2, 8, 16)).shape
            torch.Size([2, 8, 5])
        """
        features = checked_features(features, self.in_features)
        if WRAPPED not in self._modules:
            scores = affine(*self._operands(features))
            return scores if self._softcap is None else soft_capped(scores, self._softcap, not torch.is_grad_enabled())
        scores = self.get_submodule(WRAPPED)(features.to(product_dtype(first_parameter(self))))
        return soft_capped(scores if self._logit_scale is None else self._logit_scale * scores, self._softcap)

    def _operands(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """The features, weight and bias of the one product. The scale goes into those, and spares a pass over it."""
        weight, bias, scale = self.weight, self.bias, self._logit_scale
        if scale is None:
            return features, weight, bias
        return features.to(weight.dtype) * scale, weight, bias if bias is None else bias * scale

    def _score_settings(self) -> dict[str, float]:
        given = {"logit_scale": self._logit_scale, "softcap": self._softcap}
        return {name: value for name, value in given.items() if value is not None}

    def _wrap(self, layer: nn.Module) -> None:
        """Stand in for the layer: it keeps its attributes and its keys, so whatever saves or loads it still can."""
        del self.weight, self.bias
        self.add_module(WRAPPED, layer)
        self.register_state_dict_post_hook(_unprefix_keys)
        self.register_load_state_dict_pre_hook(_prefix_keys)

    def __getattr__(self, name: str) -> Any:
        """Every key of the state dict is an attribute, as `torch.distributed.checkpoint` needs."""
        own = self.__dict__
        for table in ("_parameters", "_buffers", "_modules", "_fitted"):
            if name in own.get(table, ()):
                return own[table][name]
        layer = own.get("_modules", {}).get(WRAPPED)
        return super().__getattr__(name) if layer is None or name.startswith("_") else getattr(layer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        layer: Any = self.__dict__.get("_modules", {}).get(WRAPPED)
        if layer is not None and name in layer._parameters:
            layer._parameters[name] = value  # which `functional_call` sets to a plain tensor
        elif layer is not None and name in ("weight", "bias", *layer._buffers):
            setattr(layer, name, value)
        else:
            super().__setattr__(name, value)

    def named_modules(self, memo: Any = None, prefix: str = "", remove_duplicate: bool = True) -> Any:
        """A wrapped layer goes by the head's own name, as it does in the state dict."""
        inner = f"{prefix}.{WRAPPED}" if prefix else WRAPPED
        for name, module in super().named_modules(memo, prefix, remove_duplicate):
            is_inner = name == inner or name.startswith(f"{inner}.")
            yield (prefix + name.removeprefix(inner)).lstrip(".") if is_inner else name, module

    def _size(self, axis: int, declared: int) -> int:
        """A parametrized weight is costly to make and a flattened one has no axes, so those go by what was declared."""
        if (weight := self._parameters.get("weight")) is None:
            owner: Any = self._modules.get(WRAPPED, self)
            weight = owner._parameters.get("weight", vars(owner).get("weight"))
        return weight.shape[axis] if weight is not None and weight.ndim == 2 else declared


def _unprefix_keys(head: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    inner = f"{prefix}{WRAPPED}."
    for key in [key for key in state_dict if key.startswith(inner)]:
        state_dict[prefix + key.removeprefix(inner)] = state_dict.pop(key)


def _prefix_keys(head: Any, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    for key in head.get_submodule(WRAPPED).state_dict(keep_vars=True):
        if prefix + key in state_dict:
            state_dict[f"{prefix}{WRAPPED}.{key}"] = state_dict.pop(prefix + key)


def checked_features(features: Any, width: int) -> Tensor:
    features = features if isinstance(features, Tensor) else as_tensor(features, "features")
    if features.ndim > 0 and features.shape[-1] == width:
        return features
    message = f"features have shape {tuple(features.shape)}; this head reads {width} for each row, in the last axis."
    if features.ndim > 2 and features.shape[1] == width:
        message += " These have their channels first: pass features.movedim(1, -1)."
    raise InputError(message)


def checked_positive(value: Any, name: str) -> float:
    if not (isinstance(value, Real) and 0 < float(value) < math.inf):
        raise InputError(f"{name} is {value!r:.60}; give a finite number above 0.")
    return float(value)


def checked_not_negative(value: Any, name: str) -> float:
    if not (isinstance(value, Real) and 0 <= float(value) < math.inf):
        raise InputError(f"{name} is {value!r:.60}; give a finite number that is 0 or more.")
    return float(value)


def first_parameter(module: nn.Module) -> Tensor:
    """A tensor with the device and type of the module's weight, which may itself be costly to make."""
    if (weight := module._parameters.get("weight")) is not None and weight.is_floating_point():
        return weight
    for parameter in module.parameters():
        if parameter.is_floating_point():
            return parameter
    return module.weight  # type: ignore[return-value]  # a replica of DataParallel lists no parameters


def linear_shape(layer: Any) -> tuple[int, int] | None:
    """The `out_features` and `in_features` of a layer, or of the first one that it wraps."""
    for part in layer.modules() if isinstance(layer, nn.Module) else ():
        if isinstance(getattr(part, "in_features", None), int) and isinstance(getattr(part, "out_features", None), int):
            return part.out_features, part.in_features  # type: ignore[return-value]
    return None


def has_hooks(module: nn.Module) -> bool:
    return any(getattr(module, hooks) for hooks in _HOOKS)


def why_not_fusable(layer: nn.Module) -> str | None:
    """What may make `layer(x)` differ from the product of its operands, soft-capped. None if nothing can."""
    kind = type(layer)
    if kind.forward not in (nn.Linear.forward, HeadLinear.forward) or kind.__call__ is not nn.Module.__call__:
        return f"{kind.__name__} has a forward of its own"
    if "forward" in vars(layer):
        return "its forward has been replaced"
    if (inner := layer._modules.get(WRAPPED)) is not None and why_not_plain(inner):
        return f"it takes its scores from a {type(inner).__name__} layer with an adapter or a hook"
    own = [tensor for tensor in layer._parameters.values() if tensor is not None]
    if unusual := [tensor for tensor in own if type(tensor) not in (nn.Parameter, Tensor)]:
        return f"its weight is a {type(unusual[0]).__name__}, as under sharding or quantisation"
    if has_hooks(layer):
        computed = "weight" in vars(layer) or "bias" in vars(layer)
        return "a hook computes its weight, as under pruning or weight_norm" if computed else "it has a hook"
    if any(getattr(module_globals, f"_global{hooks}") for hooks in _HOOKS):
        return "a hook is registered for all modules"
    return None


def why_not_plain(layer: nn.Module) -> str | None:
    """What may make `layer(x)` differ from `x @ weight.T + bias`, for parameters that can be set."""
    if isinstance(layer, HeadLinear) and type(layer)._operands is not HeadLinear._operands:
        return f"{type(layer).__name__} normalises its features and its weight"
    if isinstance(layer, HeadLinear) and layer._score_settings():
        return f"it has a {' and a '.join(layer._score_settings())}"
    if parametrize.is_parametrized(layer):
        return "its weight or bias is parametrized, as by weight_norm or spectral_norm"
    return why_not_fusable(layer)
