"""A head in the place of the last layer of a Hugging Face classifier.

The family's own `forward` still pools the head's scores, but it is given no labels, so that it computes no loss.
"""

import inspect
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from manyheads._utils.devices import to_device
from manyheads._utils.matrix import as_tensor
from manyheads._utils.modules import extend, override_forward, with_replaced
from manyheads.errors import InputError
from manyheads.heads import HEADS, Head
from manyheads.heads.hosts import saved_tensors
from manyheads.heads.linear import why_not_plain
from manyheads.huggingface.saving import NoHead, has_head, head_of, name_new_classes, prepare_saving

Kind = TypeVar("Kind", bound=Head)

# The options of the loss.
_WEIGHTS, _NUMBERS = ("class_weight", "pos_weight"), {"label_smoothing": float, "ignore_index": int, "z_loss": float}
_LEAD = 1e-3  # of the decided class's logit over a likelier one's, which a softmax in float32 still shows


def use_head(model: Any, kind: type[Kind], **options: Any) -> Kind:
    """Put a head in the place of the model's last layer, starting from that layer's weights.

    The model's loss is then the head's own. Its logits have a column for each class, and are calibrated if the head
    is. The largest is the head's decision or, for labels, those above 0 are.

    Args:
        model: A sequence, token or image classifier of transformers. It is changed in place.
        kind: Such as `mh.OneVsOneHead`.
        options: The head's keyword arguments, and `class_weight`, `pos_weight`, `label_smoothing`, `ignore_index` and
            `z_loss` for its loss.

    Examples:
        >>> from transformers import BertConfig, BertForSequenceClassification
        >>> from manyheads.huggingface import use_head
        >>> model = BertForSequenceClassification(BertConfig(hidden_size=12, num_hidden_layers=1, num_labels=4))
        >>> head = use_head(model, mh.OneVsOneHead)
        >>> model(torch.randint(100, (2, 8)), labels=torch.tensor([0, 3])).logits.shape
        torch.Size([2, 4])
    """
    if not (isinstance(kind, type) and issubclass(kind, Head)):
        raise InputError(f"kind is {kind!r:.60}; give the class of a head, such as mh.OneVsOneHead.")
    name, layer = _last_layer(model)
    loss: Any = {key: as_tensor(options[key], key).detach() for key in _WEIGHTS if options.get(key) is not None}
    loss |= {key: number(options[key]) for key, number in _NUMBERS.items() if key in options}
    head = _head_like(layer, kind, {key: one for key, one in options.items() if key not in (*_WEIGHTS, *_NUMBERS)})
    scores = torch.zeros(1, head.out_features)
    head.loss_from_logits(scores, scores if head.multilabel else torch.tensor([1]), **loss)  # to refuse an option now
    model.set_submodule(name, head)
    vars(model).update(_head_name=name, _first_head=head, _loss_options=loss)
    model.config.problem_type = f"{'multi' if head.multilabel else 'single'}_label_classification"
    extend(model, _classifier_members)
    prepare_saving(model, head)
    return head


def as_backbone(model: Any) -> nn.Module:
    """The `model` without its head: a module from the model's inputs to the features (..., D) of its logits' rows.

    Examples:
        >>> from transformers import BertConfig, BertForSequenceClassification
        >>> from manyheads.huggingface import as_backbone, use_head
        >>> model = BertForSequenceClassification(BertConfig(hidden_size=12, num_hidden_layers=1))
        >>> head = use_head(model, mh.SoftmaxHead)
        >>> batches = [{"input_ids": torch.randint(100, (20, 8)), "labels": torch.arange(20) % 2}]
        >>> temperature = mh.calibrate(head, *mh.embed(as_backbone(model), batches))
    """
    head_of(model)
    return _Backbone(getattr(model, "_orig_mod", model))


def load_pretrained(auto_class: Any, folder: str | Path, kind: type[Head] | None = None, **options: Any) -> Any:
    """Open what `save_pretrained` or Trainer wrote of a model with a head, calibration included.

    Args:
        auto_class: Such as `AutoModelForSequenceClassification`, or the model's own class.
        folder: A local one.
        kind: The class of the head, if it is your own.
        options: For `from_pretrained`.

    Examples:
        >>> from transformers import BertConfig, BertForSequenceClassification
        >>> from manyheads.huggingface import head_of, load_pretrained, use_head
        >>> model = BertForSequenceClassification(BertConfig(hidden_size=12, num_hidden_layers=1))
        >>> use_head(model, mh.MultiLabelHead).thresholds = [0.25, 0.5]
        >>> model.save_pretrained("tags")
        >>> head_of(load_pretrained(BertForSequenceClassification, "tags")).thresholds
        tensor([0.2500, 0.5000])
    """
    from transformers import PreTrainedConfig

    folder = Path(folder).expanduser()
    config = PreTrainedConfig.get_config_dict(folder)[0] if (folder / "config.json").is_file() else {}
    if "manyheads" not in config:
        raise InputError(f"{folder} has no config.json that names a head; give a folder that was saved after use_head.")
    record = config["manyheads"]
    built_in = {one.__name__: one for one in HEADS.values()}
    if (kind := kind or built_in.get(record["head"])) is None:
        raise InputError(f"{folder} holds a {record['head']!r}, which is not built in; give that class as kind.")
    model = _opened_without_its_head(auto_class, folder, record["layer"], options)
    head = use_head(model, kind, **record["options"])
    state = saved_tensors(folder, f"{record['layer']}.")
    if "weight" not in state:
        raise InputError(f"{folder} has no {record['layer']}.weight in its safetensors files; save the model again.")
    head.load_state_dict(state)
    return model


class _Backbone(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        copy = with_replaced(self.model, head_of(self.model), NoHead())
        return type(copy).forward(copy, *args, **kwargs)[0]


def _last_layer(model: Any) -> tuple[str, nn.Linear]:
    if has_head(model):
        raise InputError("this model has a head already; head_of(model) gives it.")
    if hasattr(model, "peft_config") or hasattr(model, "_orig_mod"):
        raise InputError("this model is wrapped already. Call use_head first, and then PEFT or torch.compile.")
    if hasattr(model, "config") and "labels" in inspect.signature(model.forward).parameters:
        for name, layer in reversed(list(model.named_modules())):
            if isinstance(layer, nn.Linear) and not name.startswith(f"{model.base_model_prefix}."):
                if layer.out_features == model.config.num_labels and why_not_plain(layer) is None:
                    return name, layer
                break
    raise InputError(
        f"{type(model).__name__} does not end in a plain linear layer with a score for each of its labels. "
        "Give a classifier of transformers, such as one from AutoModelForSequenceClassification."
    )


@torch.no_grad()
def _head_like(layer: nn.Linear, kind: type[Kind], options: dict[str, Any]) -> Kind:
    if layer.bias is None:
        options = {"bias": False} | options
    head = kind(layer.in_features, layer.out_features, device=layer.weight.device, dtype=layer.weight.dtype, **options)
    pairs = getattr(head, "pairs", None)
    for own, old in ((head.weight, layer.weight), (head.bias, layer.bias)):
        if own is not None and old is not None and (pairs is not None or own.shape == old.shape):
            own.copy_(old if pairs is None else old[pairs[0]] - old[pairs[1]])
    return head.train(layer.training)


def _opened_without_its_head(auto_class: Any, folder: Path, layer: str, options: dict[str, Any]) -> Any:
    """transformers' own report would list the head's tensors as faults."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        options = options | {"ignore_mismatched_sizes": True, "output_loading_info": True}
        model, report = auto_class.from_pretrained(folder, **options)
    finally:
        logging.set_verbosity(verbosity)
    unread = [*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]
    if others := sorted(key for key in unread if not key.startswith(f"{layer}.")):
        raise InputError(f"{folder} has no {others[0]} for a {type(model).__name__}; give the class that was saved.")
    return model


def _classifier_members(family: Any) -> dict[str, Any]:
    def forward(self: Any, given: dict[str, Any]) -> Any:
        labels, head = given.pop("labels", None), head_of(self)
        output = family.forward(self, **given)
        if isinstance(head, NoHead):
            return output
        _refuse_a_lost_calibration(head, self._first_head)
        name_new_classes(self, head)
        scores, results = output[0], {}
        if labels is not None:
            target = labels.squeeze(-1) if labels.shape == (*scores.shape[:-1], 1) and not head.multilabel else labels
            for key in self._loss_options.keys() & _WEIGHTS:  # once, since an upload in each step waits for a GPU
                self._loss_options[key] = to_device(self._loss_options[key], scores.device)
            results["loss"] = head.loss_from_logits(scores, target, **self._loss_options)
        results["logits"] = _decisive_logits(head, scores)
        return (*results.values(), *output[1:]) if isinstance(output, tuple) else type(output)(**dict(output) | results)

    # The loss is a mean over the batch, which Trainer then divides by its steps of accumulation.
    return {"forward": override_forward(family, forward), "accepts_loss_kwargs": False}


def _refuse_a_lost_calibration(head: Head, first: Head) -> None:
    if head is not first and first._applied() and not head._applied():
        raise InputError(
            "the head that use_head returned is calibrated, but PEFT uses a copy of it. "
            "Calibrate head_of(model) instead, and call forget_fitted() on the first one."
        )


def _decisive_logits(head: Head, scores: Tensor) -> Tensor:
    """The calibrated logits, moved where they would not show the decision: by thresholds, or by one-vs-one's votes."""
    predictor = head.predictor()
    logits = predictor.logits(scores)
    if head.multilabel:
        thresholds = predictor.calibration.thresholds
        return logits - thresholds.logit() if isinstance(thresholds, Tensor) else logits
    decided = predictor.decide(scores.detach())[..., None]
    best, likeliest = logits.detach().max(-1, keepdim=True)
    lift = (best - logits.detach().gather(-1, decided) + _LEAD).where(decided != likeliest, 0)
    return logits.scatter_add(-1, decided, lift)
