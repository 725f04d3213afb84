"""From the settings to the untrained model, refusing first what does not go together."""

import copy
import inspect
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from manyheads._utils.keys import spelled
from manyheads._utils.modules import evaluating
from manyheads.backbones import BACKBONES
from manyheads.data.dataset import Split
from manyheads.data.splits import Splits
from manyheads.errors import InputError, cause_of
from manyheads.heads import CosineHead, Head
from manyheads.heads.linear import why_not_plain
from manyheads.losses.targets import LossOptions
from manyheads.losses.tasks import Task
from manyheads.model import Model
from manyheads.pipeline.decide import class_indices, positive_class
from manyheads.pipeline.settings import Node, TrainSettings, bound, build, is_built, target_of
from manyheads.preprocessing.inputs import ArrayInputs, Inputs, PixelInputs, TokenInputs
from manyheads.solver.objective import prior_weights

MAX_WEIGHTS = 2**27
_FEWEST_IN_AN_EMBEDDING = 16


def build_model(settings: TrainSettings, classes: list[Any], splits: Splits, inputs: Inputs) -> Model:
    """A head or a backbone that is given as an object is copied, so that no run starts from what another has seen."""
    method, network = copy.deepcopy(settings.method), settings.backbone.network
    features = splits.train.features
    backbone = _backbone(network, backbone_arguments(classes, splits, inputs))
    if backbone is not None and network and is_built(network):
        backbone = _own_copy(backbone, splits.train)
    if (
        isinstance(inputs, ArrayInputs)
        and inputs.width is None
        and (backbone is None or "in_features" in _asked(network))
    ):
        inputs = ArrayInputs(features.width)  # rows of any shape are flattened
        for split in splits.parts.values():
            split.features = replace(split.features, row_shape=None)
    if isinstance(inputs, ArrayInputs) and (backbone is None or type(backbone) in BACKBONES.values()):
        inputs = replace(inputs, are_indices=False)  # whole numbers are then just numbers
    width = features.width if backbone is None else _output_width(backbone, splits.train)

    scores = head_class(settings).count_scores(len(classes))
    if scores * width > MAX_WEIGHTS:
        raise InputError(
            f"{scores:,} scores × {width:,} features is past the limit of {MAX_WEIGHTS:,} weights. "
            "Use fewer features or classes, or a method other than ovo."
        )
    if is_built(method):
        head = target_of(method)
        if (head.in_features, head.num_classes) != (width, len(classes)):
            raise InputError(
                f"the head is for {head.in_features} features and {head.num_classes} classes, and the data has "
                f"{width} and {len(classes)}. Give one of that size, or give its class as method."
            )
    else:
        precise = features.table.dtype == torch.float64 if backbone is None else _dtype_of(backbone) == torch.float64
        head = bound(method)(width, len(classes), dtype=torch.float64 if precise else torch.float32)
        if backbone is None and why_not_plain(head) is None:  # there is then no symmetry to break
            for parameter in (head.weight, head.bias) if head.bias is not None else (head.weight,):
                nn.init.zeros_(parameter)
    has_amounts = any(term.kind == "number" for term in getattr(inputs, "columns", []))
    if isinstance(head, CosineHead) and backbone is None and (has_amounts or width < _FEWEST_IN_AN_EMBEDDING):
        raise InputError(
            "a cosine head sees only the direction of a row, and these rows are no embeddings. "
            f"Give it a backbone, as {spelled('backbone', 'mlp')}, or use {spelled('method', 'softmax')}."
        )
    positive = positive_class(settings, head, classes, splits.train)
    return Model(head, classes, backbone=backbone, inputs=inputs, positive=positive)


def with_width(head: Head, width: int) -> Head:
    """An unfitted copy for so many features."""
    wider = copy.deepcopy(head)
    wider.in_features, wider.weight = width, nn.Parameter(head.weight.new_zeros(head.out_features, width))
    return wider


def loss_options(settings: TrainSettings, model: Model, train: Split) -> LossOptions:
    head, by_name = model.head, settings.class_weight
    options: LossOptions = {"label_smoothing": settings.label_smoothing}
    if by_name == "balanced":
        task = head.task(train.target, (len(train),), sample_weight=train.weight)
        options |= _balanced(task, head.multilabel)
    elif by_name:
        weights = torch.ones(head.num_classes)
        weights[class_indices(list(by_name), model.classes, "class_weight")] = torch.tensor(list(by_name.values()))
        options |= {"pos_weight": weights} if head.multilabel else {"class_weight": weights}
    return options


def _balanced(task: Task, multilabel: bool) -> LossOptions:
    """The options of the loss under which all classes weigh alike, or each label's two sides."""
    own, whole = prior_weights(task).float()
    if multilabel:
        return {"pos_weight": torch.where((own > 0) & (own < whole), whole / own - 1, 1)}
    return {"class_weight": torch.where(own > 0, own.sum() / own / own.count_nonzero(), 1)}


def head_class(settings: TrainSettings) -> type[Head]:
    target = target_of(settings.method)
    kind = type(target) if is_built(settings.method) else getattr(target, "func", target)
    if not (isinstance(kind, type) and issubclass(kind, Head)):
        raise InputError(
            f"method is {settings.method['_target_']!r:.60}, which is no manyheads.Head or subclass of it."
        )
    return kind


def backbone_arguments(classes: list[Any], splits: Splits, inputs: Inputs) -> dict[str, Any]:
    """Those that a backbone is given if it names them."""
    offered: dict[str, Any] = {"in_features": splits.train.features.width}
    if isinstance(inputs, PixelInputs):
        offered["image_shape"] = inputs.shape
    if isinstance(inputs, TokenInputs):
        offered["vocabulary_size"] = len(classes)
    return offered


def _backbone(network: Node | None, offered: dict[str, Any]) -> nn.Module | None:
    asked, known = _asked(network), offered | (network or {})
    if "image_shape" in asked and "image_shape" not in known:
        raise InputError("this backbone reads images, as in data=mnist. For other data use backbone=mlp.")
    if ("vocabulary_size" in asked) != ("vocabulary_size" in known) and not (network and is_built(network)):
        raise InputError("word indices need backbone=embedding, and it reads nothing else: use it with data=tokens.")
    backbone = network and build(network, **offered)
    if backbone is not None and not isinstance(backbone, nn.Module):
        raise InputError(f"the backbone is {backbone!r:.60}; give a torch.nn.Module.")
    return backbone


def _asked(network: Node | None) -> list[str]:
    return [] if network is None or is_built(network) else list(inspect.signature(bound(network)).parameters)


def _dtype_of(backbone: nn.Module) -> torch.dtype:
    return next((one.dtype for one in backbone.parameters() if one.is_floating_point()), torch.float32)


def first_rows(backbone: nn.Module, train: Split) -> Tensor:
    return train.features.for_backbone(train.features.take(slice(2)), _dtype_of(backbone))


def _own_copy(backbone: nn.Module, train: Split) -> nn.Module:
    if cause := why_not_copyable(backbone, first_rows(backbone, train)):
        raise InputError(f"the backbone cannot be copied: {cause}. Give a function that builds it, or its class.")
    return copy.deepcopy(backbone)


def _output_width(backbone: nn.Module, train: Split) -> int:
    with torch.no_grad(), evaluating(backbone.cpu()):
        return int(_output_of(backbone, first_rows(backbone, train)).shape[1])


def why_not_copyable(backbone: nn.Module, rows: Tensor) -> str | None:
    """`deepcopy` leaves functions as they are, so one that closes over the module goes on using the original."""
    try:
        trial = copy.deepcopy(backbone).cpu()
    except (RuntimeError, TypeError, ValueError) as error:
        return cause_of(error)
    if not all(parameter.is_leaf for parameter in trial.parameters()):
        return "its copy's parameters cannot be trained"
    originals = [one for one in backbone.parameters() if one.requires_grad and not nn.parameter.is_lazy(one)]
    with torch.enable_grad(), evaluating(trial):
        output = _output_of(trial, rows)
        if originals and output.requires_grad:
            gradients = torch.autograd.grad(output.sum(), originals, allow_unused=True)
            if any(gradient is not None for gradient in gradients):
                return "a lambda or a hook in it refers to the module itself"
    return None


def _output_of(backbone: nn.Module, rows: Tensor) -> Tensor:
    try:
        output = backbone(rows.cpu())
    except RuntimeError as error:
        raise InputError(f"the backbone cannot read rows of shape {tuple(rows.shape[1:])}: {error}") from error
    if getattr(output, "ndim", None) != 2:
        raise InputError(f"the backbone gives {getattr(output, 'shape', type(output))}; it must give (rows, features).")
    return output
