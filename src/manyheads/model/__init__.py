"""A fitted model with its class names and its preprocessing."""

from collections.abc import Callable, Sequence
from numbers import Real
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import torch
from torch import Tensor, nn

from manyheads._utils.matrix import Matrix, upcast
from manyheads._utils.modules import evaluating
from manyheads.errors import InputError, listed
from manyheads.heads.base import Head
from manyheads.heads.linear import first_parameter
from manyheads.heads.predictor import Predictor
from manyheads.heads.scored import Scored, score_rows
from manyheads.heads.scoring import Scoring, block_rows, whole_scores
from manyheads.losses.targets import LossOptions
from manyheads.model.explanation import BIAS, Explainer
from manyheads.model.files import Parts, read_parts, write_parts
from manyheads.preprocessing.inputs import ArrayInputs, Inputs

# Rows at a time. A backbone's hidden layers are far wider than its input.
_HEAD_ROWS, _BACKBONE_ROWS = 8192, 512
_OPPOSITES = {"true": ["false"], "1": ["0", "-1"], "yes": ["no"], "y": ["n"], "t": ["f"]}


class Model(nn.Module):
    """A head with the names of its classes, any backbone in front of it, and the encoding of its input.

    `predict` and its kin take what the model was trained on, a DataFrame or an array of N rows, and return NumPy.
    A model of a table also takes the path of a file, and one of texts or images a list of them or a folder. Its
    `options` are `header`, `separator`, `encoding`, `decimal` and `dates`, for rows that leave one of those open.
    They run in evaluation mode, and leave each module in the mode that it had.

    Args:
        head: Any head.
        classes: K different names, in the order of the head's classes: all text, or all numbers or booleans.
        backbone: A module from the encoded rows to the head's features (N, D).
        inputs: The encoding. By default the rows are numbers that are used as they are.
        positive: Of two classes, the one that thresholds and figures speak of. By default True, 1 or yes, and
            otherwise the rarer in training.

    Examples:
        >>> model = mh.Model(mh.SoftmaxHead(4, 2), ["cat", "dog"])
        >>> model.predict_proba(torch.randn(3, 4)).shape
        (3, 2)
    """

    def __init__(
        self,
        head: Head,
        classes: Sequence[Any],
        *,
        backbone: nn.Module | None = None,
        inputs: Inputs | None = None,
        positive: Any = None,
    ) -> None:
        super().__init__()
        self.classes = _plain_names(classes)
        if not len(self.classes) == len(set(self.classes)) == head.num_classes:
            raise InputError(f"the head has {head.num_classes} classes; give that many different names.")
        self.head, self.backbone = head, backbone
        self.inputs = inputs or ArrayInputs(None if backbone else head.in_features)
        self.encoders: Any = nn.ModuleDict(self.inputs.encoders)  # so that they move with the model
        if positive is not None and not (self._has_two_classes and positive in self.classes):
            raise InputError(
                f"positive is {positive!r}; it must be one of two classes, and these are {listed(self.classes)}."
            )
        self._positive = None if positive is None else self.classes.index(positive)

    @property
    def positive_index(self) -> int | None:
        if self._positive is not None or not self._has_two_classes:
            return self._positive
        return usual_positive(self.classes, self.head.priors)

    @property
    def positive(self) -> Any:
        """The positive one of two classes; None for any other model.

        Examples:
            >>> mh.Model(mh.SoftmaxHead(4, 2), ["spam", "ham"], positive="spam").positive
            'spam'
        """
        return None if self.positive_index is None else self.classes[self.positive_index]

    @property
    def threshold(self) -> float | None:
        """The probability above which the positive class is predicted; None for any other model. It can be set.

        Examples:
            >>> model = mh.Model(mh.SoftmaxHead(4, 2), ["ham", "spam"])
            >>> model.threshold = 0.25
            >>> model.threshold
            0.25
        """
        if self.positive_index is None:
            return None
        thresholds = self.predictor().calibration.class_thresholds
        return 0.5 if thresholds is None else float(f"{thresholds[self.positive_index]:.7g}")

    @threshold.setter
    def threshold(self, threshold: float) -> None:
        for name, value in self._thresholds_for(threshold).items():
            setattr(self._own_head(), name, value)

    def predictor(self, threshold: float | None = None) -> Predictor:
        """The head's, with any `threshold` in place of its own."""
        own = self.head.predictor()
        return (
            own
            if threshold is None
            else self.head.predictor(own.calibration._replace(**self._thresholds_for(threshold)))
        )

    def forward(self, features: Tensor) -> Tensor:
        """Raw scores (N, M) for features (N, ...) that are already encoded.

        Examples:
            >>> mh.Model(mh.SoftmaxHead(4, 2), ["cat", "dog"])(torch.randn(3, 4)).shape
            torch.Size([3, 2])
        """
        return self.head(self.backbone(features) if self.backbone else features)

    def predict(self, rows: Any, *, threshold: float | None = None, **options: Any) -> Any:
        """An array (N,) of class names for N rows. From a multi-label model, a list of label names for each.

        Args:
            threshold: For this call: of the positive one of two classes, or of every label.
            options: How a table is spelled.

        Examples:
            >>> features, head = torch.eye(2), mh.SoftmaxHead(2, 2)
            >>> result = mh.fit(head, features, torch.tensor([0, 1]), l2=0.1)
            >>> mh.Model(head, ["cat", "dog"]).predict(features).tolist()
            ['cat', 'dog']
        """
        return self._named(self.read(self._encoded(rows, options), self.predictor(threshold).decide))

    def predict_proba(self, rows: Any, **options: Any) -> np.ndarray:
        """Probabilities (N, K) for N rows, with columns in the order of `classes`.

        Examples:
            >>> mh.Model(mh.SoftmaxHead(4, 2), ["cat", "dog"]).predict_proba(torch.randn(3, 4)).shape
            (3, 2)
        """
        return self.read(self._encoded(rows, options), self.head.predictor().probabilities)

    def predict_set(self, rows: Any, **options: Any) -> list[list[Any]]:
        """For each of N rows, the names in its conformal prediction set.

        Examples:
            >>> head, features = mh.SoftmaxHead(4, 2), torch.randn(50, 4)
            >>> mh.conformalize(head, features, torch.arange(50) % 2, coverage=0.9)
            >>> len(mh.Model(head, ["cat", "dog"]).predict_set(features))
            50
        """
        return self._named(self.read(self._encoded(rows, options), self.head.predictor().sets))

    def predict_unsure(self, rows: Any, **options: Any) -> np.ndarray:
        """Booleans (N,): the rows that a model which was trained with `min_accuracy` leaves to a person.

        Examples:
            >>> model = mh.train(torch.eye(2).repeat(100, 1), target=[0, 1] * 100, min_accuracy=0.9).model
            >>> model.predict_unsure([[0.5, 0.5]]).tolist()
            [True]
        """
        return self.read(self._encoded(rows, options), self.head.predictor().unsure)

    def coefficients(self) -> Any:
        """The head's weights as a DataFrame (D, M): a row for each feature, by its name, and a column for each score.

        The weight of a table's number is for one standard deviation of it. The temperature is not applied.

        Examples:
            >>> table = {"soil": ["clay", "sand"] * 20, "plant": ["fern", "pine"] * 20}
            >>> weights = mh.train(table, target="plant").model.coefficients()
            >>> weights.idxmax().to_dict()
            {'fern': 'soil=clay', 'pine': 'soil=sand'}
        """
        import pandas as pd

        if self.backbone is not None:
            raise InputError("this head reads a backbone, so its weights belong to no column. Train with no backbone.")
        weights = upcast(self.head.weight.detach()).cpu().numpy().T
        scores = self.head.score_names(self.classes)
        return pd.DataFrame(weights, self.inputs.feature_names, scores, copy=True).rename_axis("feature")

    def explain(self, rows: Any, *, of: Any = None, **options: Any) -> Any:
        """What each column adds to each prediction: measured from its mean in training, or in an array from 0.

        Args:
            rows, options: As in `predict`.
            of: The class or label to explain. By default the positive class, the predicted one or the likeliest label.

        Returns:
            A DataFrame with a row for each of N rows, and a column for each column and pair that the model reads, and
            "bias". A row sums to the calibrated log-odds of one of two classes, or else to the calibrated logit.

        Examples:
            >>> table = {"soil": ["clay", "sand"] * 20, "plant": ["fern", "pine"] * 20}
            >>> mh.train(table, target="plant").model.explain({"soil": ["sand"]}).columns.tolist()
            ['soil', 'bias']
        """
        import pandas as pd

        if of is not None and of not in self.classes:
            raise InputError(f"of is {of!r}; choose from {listed(self.classes, 30)}.")
        explainer, index = Explainer(self), rows.index if isinstance(rows, pd.DataFrame) else None
        shares = explainer.shares(self._encoded(rows, options), None if of is None else self.classes.index(of))
        return pd.DataFrame(shares, index, [*explainer.names, BIAS])

    def importance(self, rows: Any = None) -> Any:
        """The mean size of each column's share, as a Series from the largest down.

        Args:
            rows: In which to measure it. By default those on which a table's model was trained.

        Examples:
            >>> table = {"soil": ["clay", "sand"] * 20, "bed": list("aabb") * 10, "plant": ["fern", "pine"] * 20}
            >>> mh.train(table, target="plant").model.importance().idxmax()
            'soil'
        """
        import pandas as pd

        sizes = Explainer(self).importance(None if rows is None else self.inputs.encode(rows))
        return pd.Series(sizes, name="importance").sort_values(ascending=False, kind="stable")

    def scoring(self, rows: Any, labels: Any = None) -> Scoring:
        """Rows as `predict` takes them, ready to be scored a block at a time. Their `labels` may be a column's name.

        Examples:
            >>> scoring = mh.Model(mh.SoftmaxHead(4, 2), ["cat", "dog"]).scoring(torch.randn(2, 4), ["dog", "cat"])
            >>> scoring.target, scoring.read(torch.sigmoid).shape
            (tensor([1, 0]), torch.Size([2, 2]))
        """
        if labels is None:
            return self.encoded_scoring(self.inputs.encode(rows))
        from manyheads.data.labels import target_for
        from manyheads.io.frames import given_columns

        columns = self.inputs.columns_of(rows, labels) if isinstance(labels, str) else given_columns(labels, "labels")
        features = self.inputs.encode(rows)
        if len(columns[0]) != len(features):
            raise InputError(f"there are {len(features):,} rows but {len(columns[0]):,} labels; give one for each.")
        return self.encoded_scoring(features, target_for(columns, self.classes, self.head.multilabel))

    def encoded_scoring(self, features: Matrix, target: Any = None) -> Scoring:
        """The same for rows that are encoded, and a target as `head.loss` takes it."""
        self._check_classes()
        like = first_parameter(self.head)

        def score(block: Tensor) -> Tensor:
            with evaluating(self):
                embedded = block if self.backbone is None else self.backbone(features.for_backbone(block, like.dtype))
                return whole_scores(self.head, embedded)

        most = min(block_rows(self.head), _BACKBONE_ROWS if self.backbone else _HEAD_ROWS)
        return Scoring(self.head, features, score, most, like.device, (len(features),), target)

    def score(self, features: Matrix, target: Any, **options: Unpack[LossOptions]) -> Scored:
        """Encoded rows with their raw scores, and their target as `head.loss` takes it."""
        return score_rows(self.encoded_scoring(features, target), **options)

    def read(self, features: Matrix, function: Callable[[Tensor], Tensor]) -> np.ndarray:
        """A function of the raw scores of encoded rows, applied a block at a time."""
        return self.encoded_scoring(features).read(lambda scores: function(scores).cpu()).numpy()

    def save(self, folder: str | Path) -> None:
        """Write the model to a new `folder`, whole or not at all. One that `load` could not give back is refused.

        Examples:
            >>> mh.Model(mh.SoftmaxHead(4, 2), ["cat", "dog"]).save("cats_and_dogs")
        """
        self._check_classes()
        write_parts(
            Path(folder).expanduser(), Parts(self.head, self.classes, self.backbone, self.inputs, self.positive)
        )

    @property
    def _has_two_classes(self) -> bool:
        return len(self.classes) == 2 and not self.head.multilabel

    def _encoded(self, rows: Any, options: dict[str, Any]) -> Matrix:
        if options and self.inputs.kind != "table":
            raise InputError(f"{listed(list(options))} is for a model of a table, and this one reads arrays.")
        return self.inputs.encode(rows, **options)

    def _check_classes(self) -> None:
        if len(self.classes) != self.head.num_classes:
            raise InputError(
                f"the head now has {self.head.num_classes} classes, and this model names {len(self.classes)}. "
                "Build a new mh.Model(model.head, names, backbone=model.backbone, inputs=model.inputs)."
            )

    def _thresholds_for(self, threshold: float) -> dict[str, Any]:
        if not (isinstance(threshold, Real) and 0 <= threshold <= 1):
            raise InputError(f"threshold is {threshold!r}; give a probability from 0 to 1.")
        if self.head.multilabel:
            return {"thresholds": torch.tensor(float(threshold), dtype=torch.float32, device="cpu")}
        if (positive := self.positive_index) is None:
            raise InputError(
                f"threshold is for two classes or for labels, and this model picks one of {len(self.classes)}."
            )
        pair = [1 - threshold, threshold] if positive else [threshold, 1 - threshold]
        return {"class_thresholds": torch.tensor(pair, dtype=torch.float32, device="cpu")}

    def _own_head(self) -> Head:
        return self.head._own_head()

    def _named(self, chosen: np.ndarray) -> Any:
        """Names for class indices (N,), or for booleans (N, K)."""
        if chosen.ndim == 1:
            return np.array(self.classes, dtype=object if isinstance(self.classes[0], str) else None)[chosen]
        return [[self.classes[index] for index in row.nonzero()[0]] for row in chosen]


def usual_positive(classes: Sequence[Any], shares: Tensor) -> int:
    """The index of the one of two classes that says yes, or else of the one with the smaller share."""
    names = [str(name).lower().removesuffix(".0") for name in classes]
    for index, name in enumerate(names):
        if names[1 - index] in _OPPOSITES.get(name, ()):
            return index
    return int(not shares[0] < shares[1])


def _plain_names(classes: Sequence[Any]) -> list[Any]:
    """As JSON can hold them: in their own type if that is one plain type, and otherwise as text."""
    names = [name.item() if isinstance(name, np.generic | Tensor) else name for name in classes]
    is_plain = any(all(type(name) is kind for name in names) for kind in (int, float, bool))
    return names if is_plain else [str(name) for name in classes]


def load(folder: str | Path, *, head: type[Head] | None = None, backbone: nn.Module | None = None) -> Model:
    """Open a saved model on the CPU, in evaluation mode. No file decides what is imported.

    Args:
        folder: What `Model.save` wrote, or the folder of a run.
        head: The head's class, if it is not a built-in one.
        backbone: If the backbone is not a built-in one, a module of the same shape, which receives the weights.

    Examples:
        >>> mh.Model(mh.SoftmaxHead(4, 2), ["cat", "dog"]).save("pets")
        >>> mh.load("pets").classes
        ['cat', 'dog']
    """
    parts = read_parts(Path(folder).expanduser(), head, backbone)
    return Model(
        parts.head, parts.classes, backbone=parts.backbone, inputs=parts.inputs, positive=parts.positive
    ).eval()
