"""How a classifier with a head is saved, whole or as an adapter of PEFT's.

Whatever loads it without the head would take the head's weight for that of a plain layer. So that weight is saved with
an extra axis, which only a head takes.
"""

from functools import wraps
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from manyheads.errors import InputError
from manyheads.heads import Head, MultiLabelHead, SoftmaxHead
from manyheads.heads.calibrated import saved_values
from manyheads.huggingface.placement import has_head, head_of, name_new_classes
from manyheads.subclassing import extend


def prepare_saving(model: Any, head: Head) -> None:
    head.register_load_state_dict_pre_hook(_drop_the_extra_axis)
    extend(model, _model_members)


def _model_members(family: Any) -> dict[str, Any]:
    @wraps(family.save_pretrained)
    def save_pretrained(self: Any, *args: Any, state_dict: Any = None, **kwargs: Any) -> Any:
        """The record is written only now, since several models may share one config."""
        name_new_classes(self, head := head_of(self))
        settings = {"bias": head.bias is not None} | head._score_settings() | head.settings()
        record = {"layer": self._head_name, "head": type(head).__name__, "options": settings | self._loss_options}
        self.config.manyheads = record
        return family.save_pretrained(self, *args, state_dict=_marked(self, state_dict), **kwargs)

    return {"save_pretrained": save_pretrained}


def _adapter_members(peft_model: Any) -> dict[str, Any]:
    @wraps(peft_model.save_pretrained)
    def save_pretrained(self: Any, *args: Any, state_dict: Any = None, **kwargs: Any) -> Any:
        if (head := head_of(self)) is self._first_head and head._applied():
            raise InputError(
                "PEFT would save this adapter without the head and its calibration. "
                f"Give its config modules_to_save=[{self._head_name!r}], or save merge_and_unload()."
            )
        return peft_model.save_pretrained(self, *args, state_dict=_marked(self, state_dict), **kwargs)

    return {"save_pretrained": save_pretrained}


def watch_for_peft() -> None:
    register_module_module_registration_hook(_when_added)


def _when_added(parent: Any, name: str, child: nn.Module | None) -> None:
    if not hasattr(type(parent), "get_base_model"):
        return
    if name == "base_model" and has_head(child):
        extend(parent, _adapter_members)
    if name == "prompt_encoder" and has_head(parent) and parent.peft_type in ("PREFIX_TUNING", "CARTRIDGE"):
        raise InputError("PEFT's prefix tuning can pass by the head's own loss and logits; use LoRA or prompt tuning.")


def _marked(model: Any, given: Any) -> dict[str, Any]:
    state = dict(given or model.state_dict())
    for name, head in model.named_modules():
        if isinstance(head, Head) and not _equals_a_plain_layer(head) and (key := f"{name}.weight") in state:
            state[key] = state[key][None]
    return state


def _equals_a_plain_layer(head: Head) -> bool:
    is_plain = type(head) in (SoftmaxHead, MultiLabelHead) and not head._score_settings()
    return is_plain and saved_values(head).keys() <= {"priors", "fingerprint"}


def _drop_the_extra_axis(head: Head, state: dict[str, Any], prefix: str, *_: Any) -> None:
    if (key := f"{prefix}weight") in state and state[key].ndim == 3:
        state[key] = state[key][0]
