"""Where the head of a classifier lies, and how it is saved: whole, or as an adapter of PEFT's."""

from functools import wraps
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from manyheads._utils.modules import extend
from manyheads.errors import InputError
from manyheads.heads import Head, MultiLabelHead, SoftmaxHead
from manyheads.heads.hosts import guard_against_plain_loading, mark


def without_peft(model: Any) -> Any:
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


def has_head(model: Any) -> bool:
    return hasattr(model, "_head_name")


def head_of(model: Any) -> Head:
    """The head that the `model` uses now. Under PEFT that is a copy of the one that `use_head` returned.

    Examples:
        >>> from transformers import BertConfig, BertForSequenceClassification
        >>> from manyheads.huggingface import head_of, use_head
        >>> model = BertForSequenceClassification(BertConfig(hidden_size=12, num_hidden_layers=1))
        >>> use_head(model, mh.SoftmaxHead) is head_of(model)
        True
    """
    if not has_head(model):
        raise InputError(f"this {type(model).__name__} has no head; call use_head, or open it with load_pretrained.")
    layer = without_peft(model).get_submodule(name := model._head_name)
    if not hasattr(layer, "_own_head"):
        raise InputError(f"{name} has become a {type(layer).__name__}; in PEFT, list it under modules_to_save alone.")
    return layer._own_head()


def name_new_classes(model: Any, head: Head) -> None:
    """Those of `add_classes`, which the config has not heard of."""
    if head.num_classes > len(names := model.config.id2label):
        model.config.id2label = {index: names.get(index, f"LABEL_{index}") for index in range(head.num_classes)}
        model.config.label2id = {name: index for index, name in model.config.id2label.items()}


class NoHead(nn.Identity):
    """In the place of a head, it lets the features out."""

    def _own_head(self) -> "NoHead":
        return self


def prepare_saving(model: Any, head: Head) -> None:
    guard_against_plain_loading(head)
    extend(model, _model_members)


def _model_members(family: Any) -> dict[str, Any]:
    @wraps(family.save_pretrained)
    def save_pretrained(self: Any, *args: Any, state_dict: Any = None, **kwargs: Any) -> Any:
        """The record is written only now, since several models may share one config."""
        name_new_classes(self, head := head_of(self))
        settings = {"bias": head.bias is not None} | head._score_settings() | head.settings()
        settings |= {key: one.tolist() if isinstance(one, Tensor) else one for key, one in self._loss_options.items()}
        self.config.manyheads = {"layer": self._head_name, "head": type(head).__name__, "options": settings}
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
        _train_the_head(child)
    if name == "prompt_encoder" and has_head(parent) and parent.peft_type in ("PREFIX_TUNING", "CARTRIDGE"):
        raise InputError("PEFT's prefix tuning can pass by the head's own loss and logits; use LoRA or prompt tuning.")


def _train_the_head(tuner: Any) -> None:
    """PEFT trains a classifier's last layer only under the names that it knows, and T5's and BART's is not one."""
    name = tuner._head_name
    for config in getattr(tuner, "peft_config", {}).values():
        names = getattr(config, "modules_to_save", None) or []
        is_new_classifier = names and config.task_type in ("SEQ_CLS", "TOKEN_CLS") and not config.inference_mode
        if is_new_classifier and not any(f".{one}." in f".{name}." for one in names):
            config.modules_to_save = [*names, name.partition(".")[0]]


def _marked(model: Any, given: Any) -> dict[str, Any]:
    state = dict(given or model.state_dict())
    for name, head in model.named_modules():
        if isinstance(head, Head) and not _scores_as_a_plain_layer(head):
            mark(state, f"{name}.weight")
    return state


def _scores_as_a_plain_layer(head: Head) -> bool:
    return type(head) in (SoftmaxHead, MultiLabelHead) and not head._score_settings()
