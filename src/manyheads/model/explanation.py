"""Each column's share of a prediction. A head with no backbone is additive, so the shares are exact."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from manyheads._utils.matrix import Matrix, as_dense, rows_within, slices
from manyheads.errors import InputError, listed
from manyheads.heads.linear import why_not_plain

BIAS = "bias"
_BLOCK_ENTRIES, _CURVE_POINTS, _DEVIATIONS = 2**20, 200, 3
_MEAN_SIZE = (2 / np.pi) ** 0.5  # of a normal number, in deviations


class Effect(NamedTuple):
    """What one column adds to each explained score: at some of its values, or for each of its categories or words."""

    kind: str  # that of the column's first term
    values: Any  # (n,)
    shares: np.ndarray  # (n, scores)
    frequency: np.ndarray | None = None  # (n,), of the categories or words in training
    is_skewed: bool = False
    unit: str = ""
    of_missing: np.ndarray | None = None  # (scores,), where a missing number has a feature of its own


class Explainer:
    """It explains the log-odds of the positive one of two classes, and otherwise each class's logit. A share is
    measured from the column's mean share in training, and the rest is the bias."""

    def __init__(self, model: Any) -> None:
        """Of a `Model`."""
        if reason := "it reads a backbone" if model.backbone else why_not_plain(model.head):
            raise InputError(f"this head's scores are no sum over the columns: {reason}. Train a plain head alone.")
        self._model, self._predictor, inputs = model, model.predictor(), model.inputs
        self.weight = self._explained_weight()  # (scores, D)
        owners, widths = owners_of(inputs, self.weight.shape[1])
        place_of = {name: place for place, name in enumerate(dict.fromkeys(owners))}
        self.names = [f"{name} (input)" if name == BIAS else name for name in place_of]
        self._owners = torch.from_numpy(np.repeat([place_of[name] for name in owners], widths))
        self._profile = getattr(inputs, "profile", None)
        self._mean = torch.from_numpy(self._profile.mean if self._profile else np.zeros(len(self._owners)))
        self._mean_shares = self._by_column(self.weight * self._mean)

    def shares(self, features: Matrix, of: int | None = None) -> np.ndarray:
        """(N, columns + 1) for encoded rows, with the bias last. They are `of` one class, if that is given."""
        runs = slices(len(features), rows_within(_BLOCK_ENTRIES, features.row_entries + len(self.names)))
        parts = [self._shares_of(features.take(run).cpu(), of) for run in runs]
        shares = np.concatenate(parts) if parts else np.zeros((0, len(self.names) + 1))
        return shares if of is None or self._model.positive_index in (None, of) else -shares

    def importance(self, features: Matrix | None) -> dict[str, float]:
        """The mean size of each column's share, in these rows or else in those of training."""
        if features is not None:
            sizes = np.abs(self.shares(features)[:, :-1]).mean(0)
        elif measured := getattr(self._model.inputs, "importance", None):
            return measured
        elif self._profile:  # as a model of format 2 has
            variances = self._by_column(self.weight.square() * torch.from_numpy(self._profile.deviation**2))
            sizes = _MEAN_SIZE * variances.mean(0).sqrt().numpy()
        else:
            raise InputError("this model keeps no summary of its training rows; give some, as importance(rows).")
        return dict(zip(self.names, sizes.tolist(), strict=True))

    def has_an_effect(self, name: str) -> bool:
        """Whether `effect` can show it."""
        kinds = [term.kind for term in getattr(self._model.inputs, "columns", []) if term.name == name]
        return bool(kinds) and kinds[0] not in ("pair", "vector", "text", "image")

    def effect(self, name: str) -> Effect:
        if not self.has_an_effect(name):
            shown = listed([one for one in self.names if self.has_an_effect(one)], 30) or "none"
            raise InputError(f"{name!r} is no column of numbers, dates, categories or words. This model has {shown}.")
        schema = self._model.inputs
        spans = [(term, span) for term, span in schema.spans() if term.name == name]
        (first, span), terms = spans[0], [term for term, _ in spans]
        weight = torch.cat([self.weight[:, span] for _, span in spans], 1)
        centre = self._mean_shares[:, self._owners[span.start]]
        if first.kind in ("categories", "words"):
            is_words = first.kind == "words"
            values = first.words if is_words else [value or "(missing)" for value in first.values]
            own = weight.T[: len(values)] - (0 if is_words else centre)
            frequency = self._profile[span].mean[: len(values)] if self._profile else np.ones(len(values))
            return Effect(first.kind, values, own.numpy(), frequency)
        values = _usual_values(terms)
        features = replace(schema, columns=[replace(first, between=None), *terms[1:]]).encode_numbers(
            np.append(values, np.nan)
        )
        shares = (as_dense(features.table).double() @ weight.T - centre).numpy()
        unit = "days" if first.between else "seconds" if first.kind == "duration" else first.unit or ""
        is_skewed = any(term.kind == "logarithm" for term in terms)
        return Effect(
            first.kind, values, shares[:-1], None, is_skewed, unit, shares[-1] if first.marks_missing else None
        )

    def _explained_weight(self) -> Tensor:
        head, positive = self._model.head, self._model.positive_index
        if positive is None:
            return head.class_prototypes().cpu().double() / float(head.temperature)
        with torch.enable_grad():
            logits = self._predictor.logits(scores := head.weight.new_zeros(head.out_features).requires_grad_())
            (slopes,) = torch.autograd.grad(logits[positive] - logits[1 - positive], scores)
        return slopes[None].cpu().double() @ head.weight.detach().cpu().double()

    def _shares_of(self, block: Tensor, of: int | None) -> np.ndarray:
        head, positive = self._model.head, self._model.positive_index
        scores = self._model.encoded_scoring(Matrix(block)).read(torch.clone)
        logits = self._predictor.logits(scores).cpu().double()
        if positive is None:
            chosen = logits.argmax(1) if head.multilabel else self._predictor.decide(scores).cpu()
            chosen = chosen if of is None else torch.full_like(chosen, of)
            calibration = self._predictor.calibration
            own = head._by_class(scores.T).T.cpu().double() / float(head.temperature)
            own += 0 if calibration.prior_shift is None else calibration.prior_shift.cpu()
            totals = own.gather(1, chosen[:, None])[:, 0]
        else:
            chosen, totals = torch.zeros(len(logits), dtype=torch.long), logits[:, positive] - logits[:, 1 - positive]
        entries = block.to_sparse_coo()
        rows, features = entries.indices()
        shares = -self._mean_shares[chosen]
        terms = entries.values() * self.weight[chosen[rows], features]
        shares.index_put_((rows, self._owners[features]), terms, accumulate=True)
        return torch.column_stack([shares, totals - shares.sum(1)]).numpy()

    def _by_column(self, table: Tensor) -> Tensor:
        return table.new_zeros(len(table), len(self.names)).index_add_(1, self._owners, table)


def owners_of(inputs: Any, width: int) -> tuple[list[str], Any]:
    """The names of the columns that the features belong to, in their order, and how many belong to each."""
    if inputs.kind == "table":
        return [term.name for term in inputs.columns], [term.width for term in inputs.columns]
    return inputs.feature_names or [f"x{place}" for place in range(width)], 1


def is_additive(model: Any) -> bool:
    return model.backbone is None and not why_not_plain(model.head)


def _usual_values(terms: list[Any]) -> np.ndarray:
    """Of a number, without the far ends of its range."""
    number, by_kind = terms[0], {term.kind: term for term in terms}
    reach = number.mean + _DEVIATIONS * number.scale * np.array([-1, 1])
    low, high = reach.clip(*number.seen) if number.seen else reach
    knots = np.array(by_kind["curve"].knots if "curve" in by_kind else [])
    if len(knots) > _DEVIATIONS:
        low, high = min(low, knots[1]), max(high, knots[-2])
    codes = np.array(by_kind["codes"].values if "codes" in by_kind else [])
    values = codes if len(codes) else np.union1d(np.linspace(low, high, _CURVE_POINTS), knots)
    return values[(low <= values) & (values <= high)]
