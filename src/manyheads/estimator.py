"""The heads and the exact fit as a scikit-learn estimator."""

import copy
import math
import warnings
from numbers import Real
from typing import Any, Self

import numpy as np
import torch
from sklearn import exceptions
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags, compute_sample_weight
from sklearn.utils.multiclass import check_classification_targets, type_of_target
from sklearn.utils.validation import check_array, check_is_fitted, column_or_1d, validate_data

from manyheads._utils.devices import float64_device
from manyheads._utils.matrix import as_tensor
from manyheads.errors import ConvergenceWarning, InputError, collected_warnings
from manyheads.heads import METHODS
from manyheads.heads.base import Head
from manyheads.heads.scoring import read_scores
from manyheads.model import Model
from manyheads.preprocessing.inputs import ArrayInputs
from manyheads.solver.fit import fit

_FEATURES: dict[str, Any] = {"accept_sparse": "csr", "dtype": [np.float64, np.float32]}
_MOST_EXACT_ENTRIES = 10_000  # up to which the last digits take next to no time


def _checked_weight(given: Any, rows: int) -> np.ndarray:
    weight = np.full(rows, given) if isinstance(given, Real) else given
    weight = check_array(weight, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
    if weight.shape != (rows,):
        raise InputError(f"sample_weight has shape {weight.shape}; give one weight for each of {rows:,} rows.")
    if (weight < 0).any() or not weight.any():
        raise InputError(f"sample_weight holds {weight.min():g}; give weights that are not negative, and not all zero.")
    return weight


class HeadClassifier(ClassifierMixin, BaseEstimator):
    """Logistic regression by `manyheads.fit`.

    Args:
        method: "softmax" stands for `LogisticRegression`, "ovr" and "ovo" for the wrappers of those names around it.
            "ovr" and "multilabel" also take a 0-or-1 matrix (N, K) as y.
        C, l1_ratio, class_weight, fit_intercept, max_iter, warm_start: As in `LogisticRegression`.
        tol: The relative gap to the optimal objective. By default 1e-4, and for float64 input of up to 10,000
            numbers as small as float64 can resolve.
        device: Where the fit runs. The fitted head, `head_`, is on the CPU.

    Examples:
        >>> from manyheads.estimator import HeadClassifier
        >>> HeadClassifier(C=10).fit([[0.0], [1.0]], ["cat", "dog"]).predict([[0.9]]).tolist()
        ['dog']
    """

    def __init__(
        self,
        method: str = "softmax",
        *,
        C: float = 1.0,
        l1_ratio: float = 0.0,
        class_weight: Any = None,
        fit_intercept: bool = True,
        tol: float | None = None,
        max_iter: int = 1000,
        warm_start: bool = False,
        device: str = "cpu",
    ) -> None:
        self.method, self.C, self.class_weight, self.fit_intercept = method, C, class_weight, fit_intercept
        self.l1_ratio, self.tol, self.max_iter, self.warm_start, self.device = (
            l1_ratio,
            tol,
            max_iter,
            warm_start,
            device,
        )

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        if self.method not in METHODS:
            raise InputError(f"method is {self.method!r}; choose one of {', '.join(METHODS)}.")
        if not isinstance(self.C, Real) or not float(self.C) > 0:
            raise InputError(f"C is {self.C!r}; give a number above 0.")
        if not isinstance(self.l1_ratio, Real) or not 0 <= float(self.l1_ratio) <= 1:
            raise InputError(f"l1_ratio is {self.l1_ratio!r}; give a number from 0, for L2, to 1, for L1.")
        before = vars(self).pop("head_", None)  # if this fit fails, its classes must not name the old head's scores
        # The fit refuses NaN and infinity itself, without another pass over the features.
        X, y = validate_data(self, X, y, multi_output=True, ensure_all_finite=False, **_FEATURES)
        weight = None if sample_weight is None else _checked_weight(sample_weight, X.shape[0])
        method, target, weight = self._read_target(y, weight)
        options = {"decision": "coupling"} if method == "ovo" else {}
        dtype = torch.float64 if X.dtype == np.float64 else torch.float32
        with torch.random.fork_rng([]):  # so that fitting draws nothing from torch's global generator
            head = METHODS[method](X.shape[1], len(self.classes_), self.fit_intercept, "cpu", dtype, **options)
        is_warm = self.warm_start and type(before) is type(head) and repr(before) == repr(head)
        if before and is_warm:
            head.load_state_dict(before.state_dict())
        if (device := float64_device(torch.device(self.device))).type != "cpu":
            head.to(device)
        self._binary: bool = method == "softmax" and len(self.classes_) == 2
        # scikit-learn fits two classes with one weight vector, which a softmax splits into two halves.
        shares = 2 if self._binary else 1
        strength = 1 / (self.C * (X.shape[0] if weight is None else weight.sum()))
        is_exact = dtype == torch.float64 and X.size <= _MOST_EXACT_ENTRIES
        with collected_warnings() as caught:
            result = fit(
                head,
                X,
                target,
                l2=shares * strength * (1 - self.l1_ratio),
                l1=strength * self.l1_ratio,
                warm_start=is_warm,
                sample_weight=weight,
                tol=self.tol or (1e-20 if is_exact else 1e-4),
                max_iterations=self.max_iter,
                class_names=self.classes_.tolist(),
                distributed=False,
            )
        for warning in caught:
            if not isinstance(warning, ConvergenceWarning):
                warnings.warn(warning, stacklevel=2)
            elif not result.gap <= (self.tol or 1e-10):
                warnings.warn(str(warning), exceptions.ConvergenceWarning, stacklevel=2)
        self.head_: Head = (head if device.type == "cpu" else head.cpu()).requires_grad_(False)
        self.n_iter_ = np.array([result.iterations])
        return self

    def predict(self, X: Any) -> np.ndarray:
        features = self._features(X)
        decided = self.head_.predict(features).numpy()
        return self.classes_[decided] if decided.ndim == 1 else decided.astype(int)

    def predict_proba(self, X: Any) -> np.ndarray:
        features = self._features(X)
        return self.head_.predict_proba(features).numpy()

    def predict_log_proba(self, X: Any) -> np.ndarray:
        with np.errstate(divide="ignore"):
            return np.log(self.predict_proba(X))

    def decision_function(self, X: Any) -> np.ndarray:
        """One score for each class, the largest for the predicted one; for two classes, the second's log-odds."""
        features = self._features(X)
        if self._binary:
            log_probs = read_scores(self.head_, features, self.head_.log_probabilities).numpy()
            return log_probs[:, 1] - log_probs[:, 0]
        reading = self.head_.log_probabilities if self.method == "ovo" else torch.clone
        return read_scores(self.head_, features, reading).numpy()

    def to_model(self) -> Model:
        """The fitted head as a `Model`, which can be saved. It keeps the classes and a DataFrame's column names.

        Examples:
            >>> from manyheads.estimator import HeadClassifier
            >>> HeadClassifier().fit([[0.0], [1.0]], ["cat", "dog"]).to_model().classes
            ['cat', 'dog']
        """
        check_is_fitted(self, "head_")
        names = self.feature_names_in_.tolist() if hasattr(self, "feature_names_in_") else None
        return Model(
            copy.deepcopy(self.head_), list(self.classes_), inputs=ArrayInputs(self.n_features_in_, names=names)
        )

    @property
    def coef_(self) -> np.ndarray:
        return self._as_sklearn(self.head_.weight.numpy())

    @property
    def intercept_(self) -> np.ndarray:
        bias = self.head_.bias
        return self._as_sklearn(np.zeros(self.head_.out_features) if bias is None else bias.numpy())

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.classifier_tags.multi_label = self.method in ("ovr", "multilabel")
        return tags

    def _read_target(self, y: Any, weight: np.ndarray | None) -> tuple[str, Any, np.ndarray | None]:
        is_table = y.ndim == 2 and y.shape[1] > 1
        if is_table or y.dtype.kind not in "biu":  # one column of whole numbers is always classes
            check_classification_targets(y)
        if is_table and type_of_target(y) == "multilabel-indicator" and self.method in ("ovr", "multilabel"):
            if self.class_weight is not None:
                raise InputError("class_weight has no meaning for rows with several labels; use sample_weight.")
            self.classes_ = np.arange(y.shape[1])
            return "multilabel", y, weight
        y = y if y.ndim == 1 else column_or_1d(y, warn=True)
        self.classes_, target = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise InputError(f"y holds only one class, {self.classes_[0]!r}; a classifier needs at least 2.")
        if self.class_weight is not None and weight is None:
            weight = np.ones(len(target))
        if isinstance(self.class_weight, str) and self.class_weight == "balanced":
            totals = np.bincount(target, weight)
            weight = weight * (totals.sum() / len(totals) / np.where(totals > 0, totals, math.inf))[target]
        elif self.class_weight is not None:
            weight = weight * compute_sample_weight(self.class_weight, self.classes_[target])
        # Two classes are one yes-or-no problem whatever the method, as in scikit-learn.
        return "softmax" if len(self.classes_) == 2 else self.method.replace("multilabel", "ovr"), target, weight

    def _as_sklearn(self, rows: np.ndarray) -> np.ndarray:
        if self._binary:
            return rows[1:] - rows[:1]
        return -rows if self.method == "ovo" else rows

    def _features(self, X: Any) -> torch.Tensor:
        check_is_fitted(self, "head_")
        return as_tensor(validate_data(self, X, reset=False, **_FEATURES), "X")
