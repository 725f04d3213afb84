"""`fit=sgd`: a head, and any backbone, by gradient steps."""

import math
from functools import partial
from typing import Any

from manyheads.data.splits import Splits
from manyheads.heads.scored import Scored, ScoredRows
from manyheads.losses.targets import LossOptions
from manyheads.model import Model
from manyheads.pipeline.fits.trainer import module_settings, record_priors, run_trainer
from manyheads.pipeline.result import Fitted, RunContext
from manyheads.pipeline.settings import SGDSettings, TrainSettings
from manyheads.training import ClassifierModule, DataModule
from manyheads.training.cross_validation import CrossValidatedModule

_HEAD_RATE, _BACKBONE_RATE = 0.02, 0.002
DEFAULT_L2 = 1e-5
_MIN_BATCH, _MAX_BATCH = 8, 128
_MIN_EPOCHS, _MAX_EPOCHS = 12, 100
# What the defaults aim at, within those limits.
_STEPS_PER_EPOCH = 16
_TOTAL_STEPS = 1500


def fit_sgd(
    model: Model, splits: Splits, options: LossOptions, settings: TrainSettings, context: RunContext, logger: Any
) -> Fitted:
    sgd, train, head = settings.fit, splits.train, model.head
    assert isinstance(sgd, SGDSettings)
    batch_size = sgd.batch_size or _default_batch_size(len(train))
    epochs = settings.trainer.max_epochs or _default_epochs(len(train), batch_size)
    rate = sgd.optimizer["lr"] or settings.backbone.lr or _default_rate(model)
    l2 = DEFAULT_L2 if settings.l2 == "auto" else settings.l2
    arguments: Any = {"l2": l2, "backbone_lr": settings.backbone.lr, **module_settings(sgd, rate), **options}
    folds = 0 if splits.folds is None else int(splits.folds.max()) + 1
    kind = partial(CrossValidatedModule, folds=folds) if folds else ClassifierModule
    module, data = kind(head, model.backbone, **arguments), DataModule(splits, batch_size, seed=settings.seed)
    data.classes = model.classes
    details = run_trainer(module, data, epochs, bool(splits.val or folds), settings, context, logger)
    if context.ranks.index > 0:
        return Fitted(l2, {}, None)

    record_priors(model, train, options)
    if isinstance(module, CrossValidatedModule):
        details["validation"] = f"by {folds}-fold cross-validation"
        return Fitted(l2, details, _out_of_fold(model, module, splits, options))
    if not (val := splits.val):
        return Fitted(l2, details, None)
    return Fitted(l2, details, model.score(val.features, val.target, **options | {"sample_weight": val.weight}))


def _out_of_fold(model: Model, module: CrossValidatedModule, splits: Splits, options: LossOptions) -> Scored:
    features, folds = splits.train.features, splits.folds
    assert folds is not None
    task = model.head.task(splits.train.target, (len(features),), **options | {"sample_weight": splits.train.weight})
    copies = [Model(one.head, model.classes, backbone=one.backbone) for one in module.copies]
    parts = [(one.encoded_scoring(features).score, (folds == fold).nonzero()[:, 0]) for fold, one in enumerate(copies)]
    return ScoredRows(model.encoded_scoring(features), task, parts)


def _default_rate(model: Model) -> float:
    return _HEAD_RATE if model.backbone is None else getattr(model.backbone, "learning_rate", _BACKBONE_RATE)


def _default_batch_size(rows: int) -> int:
    return min(_MAX_BATCH, max(_MIN_BATCH, rows // _STEPS_PER_EPOCH))


def _default_epochs(rows: int, batch_size: int) -> int:
    return min(_MAX_EPOCHS, max(_MIN_EPOCHS, math.ceil(_TOTAL_STEPS * batch_size / rows)))
