"""From the settings to the data and the untrained model, refusing first what does not go together."""

import copy
import inspect
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from manyheads.backbones import BACKBONES
from manyheads.data.dataset import Dataset, Split
from manyheads.data.duplicates import row_hashes
from manyheads.data.splits import Splits, draw_folds, make_splits
from manyheads.decisions.conformal import check_enough_rows, rows_needed
from manyheads.errors import InputError
from manyheads.heads import Head
from manyheads.heads.linear import why_not_plain
from manyheads.losses.targets import LossOptions
from manyheads.losses.tasks import Task
from manyheads.model import Model
from manyheads.modes import evaluating
from manyheads.pipeline.copying import output_of, why_not_copyable
from manyheads.pipeline.decide import class_indices, positive_class
from manyheads.pipeline.encoders import Encoders
from manyheads.pipeline.nodes import bound, build, is_built, target_of
from manyheads.pipeline.settings import FileSettings, Node, TrainSettings
from manyheads.preprocessing.inputs import ArrayInputs, PixelInputs, TokenInputs
from manyheads.solver.targets import prior_weights

MAX_WEIGHTS = 2**27
_CONFORMAL_SHARE, _CONFORMAL_ROWS = 0.15, 10_000


def load_dataset(settings: TrainSettings, encoders: Encoders) -> Dataset:
    multilabel = head_class(settings).multilabel
    if isinstance(settings.data, FileSettings):
        from manyheads.pipeline.read import load_rows  # and with it pandas and pyarrow

        return load_rows(settings.data, multilabel, encoders.for_kind)
    dataset = build(settings.data, seed=settings.seed, multilabel=multilabel)
    if not isinstance(dataset, Dataset):
        raise InputError(f"{settings.data['_target_']} returned {type(dataset).__name__}, not a Dataset.")
    return dataset


def split_dataset(dataset: Dataset, settings: TrainSettings) -> Splits:
    _check_the_head_suits(dataset, settings)
    _check_the_folds_suit(dataset, settings)
    splits = make_splits(dataset, settings.seed, conformal_fraction=_conformal_share(settings, dataset))
    if splits.val is None:
        splits.folds = draw_folds(splits.train, settings.seed, settings.folds, settings.val_fraction)
    if settings.coverage:
        classes = splits.conformal.target if splits.conformal else splits.train.target[:0]
        check_enough_rows(classes, dataset.classes, settings.coverage, settings.coverage_per_class)
    return splits


def count_test_rows_seen(splits: Splits) -> int:
    """Those whose features stand in a row that was fitted or calibrated on."""
    seen = np.concatenate([row_hashes(split.features) for name, split in splits.parts.items() if name != "test"])
    return int(np.isin(row_hashes(splits.test.features), seen).sum()) if splits.test else 0


def build_model(settings: TrainSettings, classes: list[Any], splits: Splits) -> Model:
    """A head or a backbone that is given as an object is copied, so that no run starts from what another has seen."""
    method, network = copy.deepcopy(settings.method), settings.backbone.network
    features, inputs = splits.train.features, splits.inputs
    backbone = _backbone(network, classes, splits)
    if backbone is not None and network and is_built(network):
        backbone = _own_copy(backbone, splits.train)
    if (
        isinstance(inputs, ArrayInputs)
        and inputs.width is None
        and (backbone is None or "in_features" in _asked(network))
    ):
        inputs = splits.inputs = ArrayInputs(features.width)  # rows of any shape are flattened
        for split in splits.parts.values():
            split.features = replace(split.features, row_shape=None)
    if isinstance(inputs, ArrayInputs) and (backbone is None or type(backbone) in BACKBONES.values()):
        inputs = splits.inputs = replace(inputs, are_indices=False)  # whole numbers are then just numbers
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
    positive = positive_class(settings, head, classes, splits.train)
    return Model(head, classes, backbone=backbone, inputs=inputs, positive=positive)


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


def _check_the_head_suits(dataset: Dataset, settings: TrainSettings) -> None:
    head = head_class(settings)
    target = dataset.train.target
    if settings.coverage and head.multilabel:
        raise InputError("coverage is for heads that pick one class; a multi-label head has thresholds instead.")
    if head.multilabel and target.ndim == 1:
        raise InputError(
            f"{head.__name__} needs rows with any number of labels, and {dataset.name} has one class a row. "
            "Use method=softmax, ovr or ovo, or data=toy2d_tags."
        )
    if not head.multilabel and target.ndim > 1:
        raise InputError(
            f"{head.__name__} needs one class index a row, and a row of {dataset.name} has several labels. "
            "Use method=multilabel, or for class probabilities, mh.fit."
        )
    if len(dataset.classes) < (1 if head.multilabel else 2):
        raise InputError(f"{dataset.name} has the classes {dataset.classes}; there is nothing to tell apart.")
    head.count_scores(len(dataset.classes))


def _check_the_folds_suit(dataset: Dataset, settings: TrainSettings) -> None:
    if settings.folds and dataset.val:
        raise InputError("folds cross-validates the training rows, and validation rows are given too. Give only one.")
    if settings.folds and dataset.train.times is not None:
        raise InputError("folds would fit on later rows than it scores, which data.time rules out. Give only one.")


def backbone_arguments(classes: list[Any], splits: Splits) -> dict[str, Any]:
    """Those that a backbone is given if it names them."""
    offered: dict[str, Any] = {"in_features": splits.train.features.width}
    if isinstance(splits.inputs, PixelInputs):
        offered["image_shape"] = splits.inputs.shape
    if isinstance(splits.inputs, TokenInputs):
        offered["vocabulary_size"] = len(classes)
    return offered


def _backbone(network: Node | None, classes: list[Any], splits: Splits) -> nn.Module | None:
    offered = backbone_arguments(classes, splits)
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
        return int(output_of(backbone, first_rows(backbone, train)).shape[1])


def _conformal_share(settings: TrainSettings, dataset: Dataset) -> float:
    """15% of the rows, or 10,000 if that is fewer; but more, up to a half, where the coverage needs them."""
    if not settings.coverage:
        return 0
    rows = len(dataset.train) * (1 if dataset.test else 1 - dataset.test_fraction)
    counts = dataset.train.target.bincount() * rows / len(dataset.train)
    scarcest = float(counts[counts > 0].min()) if settings.coverage_per_class else rows
    needed = (rows_needed(settings.coverage) + 2) / scarcest
    return min(0.5, max(needed, min(_CONFORMAL_SHARE, _CONFORMAL_ROWS / rows)))
