"""A head's calibration inside other libraries' modules, which would lose it.

PEFT and transformers load only the keys that a new head has, PEFT's wrapper passes on what is read from it but not what
is set, and weight averaging saves a copy that it made before training. A head has no way to its parent, so torch is
asked to tell when one is put into such a host.
"""

from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.optim.swa_utils import AveragedModel

from manyheads._utils.modules import extend
from manyheads.errors import InputError, listed
from manyheads.heads.calibrated import CalibratedLinear, saved_values
from manyheads.heads.fingerprint import matches
from manyheads.heads.fitted import SAVED, STEPS

_AFTER_LOADING = "_adjust_missing_and_unexpected_keys"  # the last step of `from_pretrained`


def watch_for_hosts() -> None:
    register_module_module_registration_hook(_when_added)


def saved_tensors(folder: str | Path, prefix: str) -> dict[str, Tensor]:
    """Those that `save_pretrained` wrote under this prefix, without it."""
    from safetensors import safe_open

    tensors: dict[str, Tensor] = {}
    for path in sorted(Path(folder).glob("model*.safetensors")):
        with safe_open(path, "pt") as file:
            keys = [key for key in file.keys() if key.startswith(prefix)]  # noqa: SIM118
            tensors |= {key.removeprefix(prefix): file.get_tensor(key) for key in keys}
    return tensors


def _when_added(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if type(parent).__name__ == "ModulesToSaveWrapper" and _heads_in(child):
        extend(parent, _wrapper_members)
    elif isinstance(parent, AveragedModel) and _heads_in(child):
        extend(parent, _average_members)
    elif isinstance(child, CalibratedLinear) and type(parent).__module__.startswith("transformers."):
        guard_against_plain_loading(child)
    # `from_pretrained` builds its model on the meta device.
    elif hasattr(type(parent), _AFTER_LOADING) and any(head.weight.is_meta for head in _heads_in(child).values()):
        vars(parent)[_AFTER_LOADING] = partial(_load_what_was_fitted, parent)


def _heads_in(module: nn.Module | None) -> dict[str, Any]:
    named = () if module is None else module.named_modules()
    return {name: one for name, one in named if isinstance(one, CalibratedLinear)}


def _wrapper_members(wrapper: Any) -> dict[str, Any]:
    def set_attribute(self: Any, name: str, value: Any) -> None:
        if name in STEPS and isinstance(self.original_module, CalibratedLinear):
            return setattr(self._own_head(), name, value)
        return wrapper.__setattr__(self, name, value)

    def load(self: Any, state: dict[str, Any], prefix: str, *others: Any) -> None:
        """PEFT has moved the weights to where the adapter's copy lies, and left the rest."""
        fitted = [f"{head}.{name}".lstrip(".") for head in _heads_in(self.original_module) for name in SAVED]
        for inner in (f"{prefix}modules_to_save.{adapter}." for adapter in self.modules_to_save):
            if any(key.startswith(inner) for key in state):
                state.update({inner + key: state.pop(prefix + key) for key in fitted if prefix + key in state})
        wrapper._load_from_state_dict(self, state, prefix, *others)

    return {"__setattr__": set_attribute, "_load_from_state_dict": load}


def _average_members(average: Any) -> dict[str, Any]:
    def update_parameters(self: Any, model: nn.Module) -> None:
        if "_followed" not in vars(self):
            vars(self)["_followed"] = list(_heads_in(model).values())
            for head in _heads_in(self.module).values():
                head.forget_fitted()  # which belonged to the weights before training
        average.update_parameters(self, model)

    def state_dict(self: Any, *args: Any, **kwargs: Any) -> Any:
        """Lightning gives the averaged weights to the model that it trained, and that one is calibrated."""
        for head, followed in zip(_heads_in(self.module).values(), vars(self).get("_followed", ()), strict=False):
            if "fingerprint" in (values := saved_values(followed)) and matches(head, values["fingerprint"]):
                head._keep(head._copies(followed._fitted))
        return average.state_dict(self, *args, **kwargs)

    return {"update_parameters": update_parameters, "state_dict": state_dict}


def guard_against_plain_loading(head: nn.Module) -> None:
    if _mark_if_calibrated not in head._state_dict_hooks.values():
        head.register_state_dict_post_hook(_mark_if_calibrated)
        head.register_load_state_dict_pre_hook(_drop_the_extra_axis)


def mark(state: dict[str, Any], key: str) -> None:
    """transformers' own classes would load a head's weight into a plain layer. Only a head takes an extra axis."""
    if key in state and state[key].ndim == 2:
        state[key] = state[key][None]


def _mark_if_calibrated(head: Any, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    if f"{prefix}fingerprint" in state:
        mark(state, f"{prefix}weight")


def _drop_the_extra_axis(head: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    if (key := f"{prefix}weight") in state and state[key].ndim == 3:
        state[key] = state[key][0]


def _load_what_was_fitted(model: Any, report: Any) -> None:
    del vars(model)[_AFTER_LOADING]
    getattr(model, _AFTER_LOADING)(report)
    for name, head in _heads_in(model).items():
        if not (lost := {f"{name}.{key}" for key in SAVED} & set(report.unexpected_keys)):
            continue
        saved = saved_tensors(model.name_or_path, f"{name}.")
        if "fingerprint" not in saved:
            raise InputError(
                f"from_pretrained would drop {listed(sorted(lost))} of {model.name_or_path!r}. "
                "Load the model from a local folder, such as the one that huggingface_hub.snapshot_download gives."
            )
        head.load_state_dict({key: saved[key] for key in SAVED if key in saved}, strict=False)
        report.unexpected_keys = set(report.unexpected_keys) - lost
