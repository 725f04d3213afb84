"""The blocks of features that the exact fit of a run is offered, and the choice among them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from manyheads._utils.folds import NEVER_HELD_OUT, hold_out
from manyheads._utils.matrix import scaled, select_columns, stacked, upcast
from manyheads.data.dataset import Split
from manyheads.data.splits import Splits
from manyheads.heads import Head
from manyheads.heads.scored import ScoredBlock
from manyheads.losses.targets import LossOptions
from manyheads.pipeline.fits.screening import PairScreen, curves_for
from manyheads.pipeline.fits.selection import Block, Candidate, Selection, simplest
from manyheads.pipeline.settings import TrainSettings
from manyheads.preprocessing.categories import Categories, Codes
from manyheads.preprocessing.content import Vector, Words
from manyheads.preprocessing.curves import NumericFeatures
from manyheads.preprocessing.quantities import Number
from manyheads.preprocessing.schema import Schema
from manyheads.preprocessing.terms import Term
from manyheads.solver.problem import Parameters, Penalty

PLAIN, CURVES, CODES, PAIRS = "other columns", "curves", "codes", "pairs"
# The choice is made on a sample of so many rows, or of as many as hold so many outside the commonest class.
_MOST_ROWS, _ENOUGH_MINORITY_ROWS = 50_000, 5_000
# Room for derived features: in all rows together, times the scores, and of curves alone.
_MOST_ENTRIES, _MOST_WEIGHTS, _MOST_CURVE_FEATURES = 200_000_000, 50_000, 1500
_LEAST_ROOM = 24  # for a curve and a pair. Thousands of classes leave less, and their residuals would take gigabytes.
_USUAL_PAIRS = 24
# The variance of a weight at which each walk starts; for a text, an image or a vector, that of its score.
_FIRST_VARIANCE, _FIRST_SCORE_VARIANCE = {CURVES: 0.1, CODES: 0.1, PAIRS: 0.5}, 30


class Choice(NamedTuple):
    terms: list[Term]  # none for an array
    scales: Tensor  # (D,)
    block_scales: dict[str, float]
    penalty: Penalty
    start: Parameters  # for the scaled features
    held_out: list[ScoredBlock] | None  # unless only a sample of the rows was judged


class Evidence:
    """The rows on which a choice is made: those of training, and then any of validation as the one fold."""

    def __init__(self, splits: Splits, options: LossOptions, seed: int) -> None:
        train, val, self._options = splits.train, splits.val, options
        self.splits = {"train": train} | ({"val": val} if val else {})
        self.rows = {name: _sample(split, seed) for name, split in self.splits.items()}
        if splits.folds is not None and splits.folds.max() == 0:  # the one part that is held out is small already
            self.rows["train"] = torch.cat([self.rows["train"], (splits.folds == 0).nonzero()[:, 0]]).unique()
        self.share = len(self.rows["train"]) / len(train)
        self._parts = [split.subset(self.rows[name]) for name, split in self.splits.items()]
        self.features = (stacked([part.features for part in self._parts]) if val else self._parts[0].features).take()
        self.features = upcast(self.features)
        self.is_training = torch.arange(self.features.shape[0]) < len(self._parts[0])
        self.folds = self.is_training * NEVER_HELD_OUT if splits.folds is None else splits.folds[self.rows["train"]]

    def selection(self, head_for: Callable[[int], Head], settings: TrainSettings, **options: Any) -> Selection:
        weight = torch.cat([torch.ones(len(one)) if one.weight is None else one.weight for one in self._parts])
        target, groups = torch.cat([part.target for part in self._parts]), self._parts[-1].units
        if groups is not None:
            groups = torch.cat([groups.new_zeros(len(target) - len(groups)), groups])
        options |= self._options | {"sample_weight": weight, "groups": groups, "distributed": False}
        return Selection(target, self.folds, head_for, {"l2": settings.l2, "l1": settings.l1}, **options)

    def choice(self, chosen: Candidate, scales: Tensor, settings: TrainSettings) -> Choice:
        """`scales` is of each feature, within its block."""
        blocks, weights, bias = chosen.blocks, chosen.weights[0], chosen.biases[0]
        widths = [sum(term.width for term in block.terms) or len(scales) for block in blocks.values()]
        scales = scales * torch.tensor([block.scale for block in blocks.values()]).repeat_interleave(
            torch.tensor(widths)
        )
        start = [
            weights[name] / block.scale if name in weights and name != PAIRS else bias.new_zeros(len(bias), width)
            for (name, block), width in zip(blocks.items(), widths, strict=True)
        ]
        held_out, first = None, len(self._parts[0]) if "val" in self.splits else 0
        if all(len(self.rows[name]) == len(split) for name, split in self.splits.items()):
            held_out = [block._replace(rows=block.rows - first) for part in chosen.held_out for block in part]
        # With more rows, a penalty that was chosen keeps its weight against the summed loss.
        penalty = chosen.penalty._replace(l2=chosen.penalty.l2 * (self.share if settings.l2 == "auto" else 1))
        terms = [term for block in blocks.values() for term in block.terms]
        block_scales = {name: block.scale for name, block in blocks.items()}
        return Choice(terms, scales, block_scales, penalty, Parameters(torch.cat(start, 1), bias), held_out)


def has_a_choice(schema: Schema, may_add: bool) -> bool:
    sources = [term for term in schema.columns if isinstance(term, Number | Categories)]
    return len(_terms_by_block(schema, may_add)) > 1 or (may_add and bool(sources))


def choose_terms(
    schema: Schema, evidence: Evidence, selection: Selection, values: Tensor | None, settings: TrainSettings
) -> Choice:
    """`values` are those of the schema's sources in the rows of the evidence. Without them, the terms stay."""
    span_of, blocks = {id(term): span for term, span in schema.spans()}, {}
    for name, terms in _terms_by_block(schema, values is not None).items():
        columns = np.concatenate([np.arange(span_of[id(term)].start, span_of[id(term)].stop) for term in terms])
        blocks[name] = Block(terms, [select_columns(evidence.features, torch.from_numpy(columns))])
    first = next(iter(blocks))
    chosen = selection.first(first, blocks.pop(first))
    if values is not None and first == PLAIN:
        chosen = _with_derived_terms(chosen, blocks.pop(CODES, None), schema, evidence, selection, values, settings)
    for name, block in blocks.items():
        variance = _FIRST_SCORE_VARIANCE / (_total_variance(block.features[0]) or 1)
        chosen = selection.with_block(chosen, name, block, variance, is_optional=False)
    return evidence.choice(chosen, torch.ones(()), settings)


def choose_scales(evidence: Evidence, selection: Selection, settings: TrainSettings) -> Choice:
    """Whether an array's columns do better standardised than as they are."""
    deviations = evidence.features[evidence.is_training].double().std(0)
    standard = deviations.reciprocal().nan_to_num(1, 1).to(evidence.features.dtype)
    given = selection.first(PLAIN, Block([], [evidence.features]))
    chosen = simplest([given, selection.first(PLAIN, Block([], [scaled(evidence.features, standard)]))])
    return evidence.choice(chosen, torch.ones_like(standard) if chosen is given else standard, settings)


def _with_derived_terms(
    linear: Candidate,
    codes: Block | None,
    schema: Schema,
    evidence: Evidence,
    selection: Selection,
    values: Tensor,
    settings: TrainSettings,
) -> Candidate:
    sources, chosen, is_training = schema.sources, linear, evidence.is_training
    room = min(_MOST_ENTRIES // len(evidence.splits["train"]), _MOST_WEIGHTS // len(linear.biases[0]))
    tries_curves, tries_pairs = (
        room >= _LEAST_ROOM if asked == "auto" else asked for asked in (settings.curves, settings.pairs)
    )

    def features_of(terms: list[Any]) -> Tensor:
        return NumericFeatures(sources, terms)(values)

    if tries_curves:
        residuals = torch.stack(selection.residuals(chosen)).sum(0)[is_training]
        curves: Any = curves_for(sources, values[is_training], residuals, min(_MOST_CURVE_FEATURES, room // 2))
        if curves := NumericFeatures(sources, curves).derived:
            block = Block(curves, [features_of(curves)])
            chosen = selection.with_block(chosen, CURVES, block, _FIRST_VARIANCE[CURVES], settings.curves == "auto")
            room -= block.features[0].shape[1] * (CURVES in chosen.blocks)
    if codes:
        chosen = selection.with_block(chosen, CODES, codes, _FIRST_VARIANCE[CODES], is_optional=True)
    if tries_pairs and len(sources) > 1:
        # Each fold picks its own pairs, so that the rows which judge them had no say.
        is_auto, taken = settings.pairs == "auto", {term.name for term in schema.columns}
        screen = PairScreen(sources, values[is_training], _importance(chosen), taken)
        most = _USUAL_PAIRS if settings.pairs == "auto" else settings.pairs
        excesses = [screen.excess(residuals[is_training]) for residuals in selection.residuals(chosen)]
        of_folds = [screen.best(excess, most, room, is_auto) for excess in excesses]
        if pairs := screen.best(torch.stack(excesses).mean(0), most, room, is_auto):
            block = Block([*pairs], list(map(features_of, of_folds)))
            chosen = selection.with_block(chosen, PAIRS, block, _FIRST_VARIANCE[PAIRS], is_auto)
    return chosen if chosen is linear else selection.rescaled(chosen, PLAIN)


def _terms_by_block(schema: Schema, parts_codes: bool) -> dict[str, list[Term]]:
    blocks: dict[str, list[Term]] = {PLAIN: []}
    for term in schema.columns:
        own = CODES if isinstance(term, Codes) and parts_codes else PLAIN
        blocks.setdefault(f"column {term.name}" if isinstance(term, Vector | Words) else own, []).append(term)
    return {name: terms for name, terms in blocks.items() if terms}


def _importance(candidate: Candidate) -> dict[str, float]:
    """Roughly, by the size of each column's weights."""
    sizes: dict[str, float] = {}
    for name, weight in candidate.weights[0].items():
        block = candidate.blocks[name]
        squares = weight.square().sum(0).cpu().numpy()
        starts = np.cumsum([0, *(term.width for term in block.terms[:-1])])
        for term, size in zip(block.terms, np.add.reduceat(squares, starts).tolist(), strict=True):
            sizes[term.name] = sizes.get(term.name, 0) + size
    return sizes


def _total_variance(features: Tensor) -> float:
    if features.layout == torch.strided:
        return float(features.var(0).sum())
    return float(features.values().square().sum()) / features.shape[0]


def _sample(split: Split, seed: int) -> Tensor:
    minority = len(split) - int(split.target.bincount().max()) if split.target.ndim == 1 else len(split)
    share = max(_MOST_ROWS / len(split), _ENOUGH_MINORITY_ROWS / max(1, minority))
    if share > 0.5:
        return torch.arange(len(split))
    strata = split.target if split.target.ndim == 1 else torch.zeros(len(split), dtype=torch.long)
    return hold_out(strata, share, seed + 1).nonzero()[:, 0]
