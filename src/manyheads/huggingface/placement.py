"""Where the head of a classifier lies, with or without PEFT around the model."""

from typing import Any

from torch import nn

from manyheads.errors import InputError
from manyheads.heads import Head


def without_peft(model: Any) -> Any:
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


def has_head(model: Any) -> bool:
    return hasattr(model, "_head_name")


def head_of(model: Any) -> Head:
    """The head that the `model` uses now. Under PEFT that is a copy of the one that `use_head` returned.

    Example:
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
