"""The names of `import manyheads as mh`. They need torch, and neither Lightning, Hydra nor pandas."""

from manyheads.decisions.conformal import conformalize
from manyheads.decisions.priors import estimate_priors, set_priors
from manyheads.decisions.temperature import calibrate
from manyheads.decisions.thresholds import tune_thresholds
from manyheads.errors import ConvergenceWarning, DataWarning, InputError
from manyheads.evaluation import evaluate
from manyheads.heads import (
    METHODS,
    AsymmetricHead,
    CosineHead,
    FocalHead,
    Head,
    MultiClassHead,
    MultiLabelHead,
    OneVsOneHead,
    OneVsRestHead,
    SoftmaxHead,
)
from manyheads.heads.functional import linear_binary_cross_entropy, linear_cross_entropy
from manyheads.losses.targets import LabelIndices
from manyheads.model import Model, load
from manyheads.model.embedding import embed
from manyheads.run import Run, train
from manyheads.sampling import sample, temperature_for, token_probs
from manyheads.solver.fit import FitResult, fit, fit_path

__all__ = [
    "METHODS",
    "AsymmetricHead",
    "ConvergenceWarning",
    "CosineHead",
    "DataWarning",
    "FitResult",
    "FocalHead",
    "Head",
    "InputError",
    "LabelIndices",
    "Model",
    "MultiClassHead",
    "MultiLabelHead",
    "OneVsOneHead",
    "OneVsRestHead",
    "Run",
    "SoftmaxHead",
    "calibrate",
    "conformalize",
    "embed",
    "estimate_priors",
    "evaluate",
    "fit",
    "fit_path",
    "linear_binary_cross_entropy",
    "linear_cross_entropy",
    "load",
    "sample",
    "set_priors",
    "temperature_for",
    "token_probs",
    "train",
    "tune_thresholds",
]
