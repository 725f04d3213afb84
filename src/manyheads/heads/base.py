"""What all heads share: a linear layer, its loss, and the predictions made from its scores."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Self, Unpack

import torch
from torch import Tensor, nn

from manyheads._utils.devices import as_float64, can_inspect
from manyheads._utils.matrix import as_tensor, at_least_float32
from manyheads.errors import InputError
from manyheads.heads.calibrated import CalibratedLinear, add_classes
from manyheads.heads.fitted import Calibration
from manyheads.heads.linear import (
    checked_features,
    checked_not_negative,
    checked_positive,
    first_parameter,
    linear_shape,
    why_not_plain,
)
from manyheads.heads.predictor import ClassPredictor, LabelPredictor, Predictor, TopK
from manyheads.heads.routes import (
    TABLES,
    Logits,
    Reduction,
    RowValues,
    TaskReader,
    check_reduction,
    divergence_task,
    logit_values,
    ordinary_loss,
    row_values,
    statistics_task,
)
from manyheads.heads.scoring import Scoring, fits_whole, read_scores, scoring_of, table_bytes
from manyheads.losses.builtin import builtin_loss
from manyheads.losses.shards import Statistics
from manyheads.losses.targets import IGNORE_INDEX, LabelIndices, LossOptions, Route, TargetReader, check_option_names
from manyheads.losses.tasks import Task

_READING_TABLES = 4  # of the size of the scores, on the way to probabilities


class Head(CalibratedLinear, ABC):
    """An `nn.Linear` from D features to M scores, with a loss and a way to read the scores as K classes or labels.

    Every loss and prediction is made from `head(features)`, so hooks, adapters and your own `forward` count in all
    of them. To make a new head, subclass `MultiClassHead` or one of the four built-in heads.

    Args:
        in_features: D.
        num_classes: K.
        bias, device, dtype: As in `nn.Linear`.
        memory_budget: The most bytes of scores that `loss` and the predictions hold at once. By default 128 MiB on
            a CPU and 1 GiB on a GPU.
        logit_scale: Multiplies the scores.
        softcap: Then holds them within ±softcap, as softcap × tanh(scores / softcap).

    Examples:
        >>> isinstance(mh.SoftmaxHead(16, 5), (mh.Head, torch.nn.Linear))
        True
    """

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        memory_budget: int | None = None,
        logit_scale: float | None = None,
        softcap: float | None = None,
    ) -> None:
        fewest = 1 if self.multilabel else 2
        if in_features < 1 or num_classes < fewest:
            raise InputError(
                f"a head needs at least 1 feature and {fewest} classes; got {in_features} and {num_classes}."
            )
        super().__init__(in_features, self.count_scores(num_classes), bias, device, dtype)
        self.memory_budget = memory_budget
        self._logit_scale = None if logit_scale is None else checked_positive(logit_scale, "logit_scale")
        self._softcap = None if softcap is None else checked_positive(softcap, "softcap")

    @classmethod
    def from_linear(cls, linear: nn.Module, **options: Any) -> Self:
        """A head whose scores are those of `linear`.

        It shares the weight and bias of a plain layer, so any tie to an embedding holds. A layer with an adapter, a
        hook or a parametrization is wrapped, and is called for the scores.

        Args:
            linear: An `nn.Linear`, or a module that stands in for one, as an adapter does.
            options: The head's keyword arguments, such as `memory_budget`.

        Examples:
            >>> output_layer = torch.nn.Linear(16, 1000, bias=False)
            >>> mh.SoftmaxHead.from_linear(output_layer).weight is output_layer.weight
            True
        """
        layer: Any = linear
        if (shape := linear_shape(layer)) is None or not list(layer.parameters()):
            raise InputError(f"{type(layer).__name__} lacks in_features, out_features or weights; give an nn.Linear.")
        is_plain = why_not_plain(layer) is None
        scores, in_features = layer.weight.shape if is_plain else shape
        head = cls(in_features, cls.count_classes(scores), False, "meta", first_parameter(layer).dtype, **options)
        if is_plain:
            head.weight, head.bias = layer.weight, layer.bias
        else:
            head._wrap(layer)
        if (
            any(tensor.is_meta for tensor in (*head.parameters(), *head.buffers()))
            and not first_parameter(layer).is_meta
        ):
            raise InputError(
                f"{cls.__name__} has tensors of its own, which a linear layer cannot give. "
                "Build it as usual, and set its weight and bias to the layer's."
            )
        return head

    @property
    def num_classes(self) -> int:
        """K. It follows the weight, if that is replaced or resized.

        Examples:
            >>> head = mh.OneVsOneHead(16, 5)
            >>> head.num_classes, head.out_features
            (5, 10)
        """
        return self.count_classes(self.out_features)

    def add_classes(self, count: int) -> None:
        """Append `count` classes or labels, in place. No prediction changes until the head is trained again.

        The weight and the bias are new parameters, so build the optimizer afterwards. Any calibration is kept.

        Examples:
            >>> head, features = mh.OneVsOneHead(16, 3), torch.randn(8, 16)
            >>> before = head.predict(features)
            >>> head.add_classes(2)
            >>> head.num_classes, torch.equal(head.predict(features), before)
            (5, True)
        """
        add_classes(self, count)

    # What a subclass defines.

    @abstractmethod
    def read_target(self, target: Any, reader: TargetReader) -> Task:
        """Choose the loss, and lay the target against the scores.

        Args:
            target: As the user gave it to `loss` or `fit`.
            reader: Checks the target and the options, and flattens them to N rows.

        Returns:
            A `Task`: the loss, the target, and each row's weight (N,).

        Examples:
            >>> from manyheads.losses.rules import CrossEntropy
            >>> from manyheads.losses.tasks import Task
            >>> class SmoothedHead(mh.SoftmaxHead):
            ...     def read_target(self, target, reader):
            ...         return Task(CrossEntropy(smoothing=0.1), *reader.classes(target), self.num_classes)
            >>> SmoothedHead(16, 5).loss(torch.randn(2, 16), torch.tensor([0, 4])).backward()
        """

    @staticmethod
    def count_scores(num_classes: int) -> int:
        """M, the number of scores that `num_classes` classes need.

        Examples:
            >>> mh.OneVsOneHead.count_scores(5)
            10
        """
        return num_classes

    @staticmethod
    def count_classes(num_scores: int) -> int:
        """K, the number of classes that `num_scores` scores stand for.

        Examples:
            >>> mh.OneVsOneHead.count_classes(10)
            5
        """
        return num_scores

    def score_names(self, classes: Sequence[Any]) -> list[Any]:
        """A name for each of the M scores, from those of the K classes.

        Examples:
            >>> mh.OneVsOneHead(16, 3).score_names("abc")
            ['a vs b', 'a vs c', 'b vs c']
        """
        return list(classes)

    def settings(self) -> dict[str, Any]:
        """The subclass's own constructor arguments, as plain data, for `Model.save`.

        Examples:
            >>> mh.OneVsOneHead(16, 5).settings()
            {'decision': 'votes'}
        """
        return {}

    # The loss.

    def loss(
        self,
        features: Tensor,
        target: Any,
        reduction: Reduction = "mean",
        *,
        sample_weight: Any = None,
        class_weight: Any = None,
        pos_weight: Any = None,
        label_smoothing: float = 0.0,
        ignore_index: int = IGNORE_INDEX,
        z_loss: float = 0.0,
        denominator: Tensor | float | None = None,
    ) -> Tensor:
        """The training loss of `head(features)`, within the memory budget. It has no temperature and no penalty.

        Args:
            features: (..., D), dense or sparse.
            target: Class indices (...) or class probabilities (..., K). For labels, (..., K) or `LabelIndices`.
            reduction: "mean" is Σ weight × loss / Σ weight, and 0 if no row counts. Also "sum" and "none".
            sample_weight: (...), one weight for each row.
            class_weight: (K,). A row is weighted by its true class. Not for labels.
            pos_weight: (K,), the weight of each score's positive term. For one-vs-rest and labels.
            label_smoothing: The share of each target that is spread evenly.
            ignore_index: The target that leaves a row, or one label of a row, out of the loss.
            z_loss: Adds this times logsumexp(scores)² to each row's loss. For softmax.
            denominator: Divides in place of Σ weight, for a batch that is spread over several calls or processes.

        Returns:
            One number or, with reduction="none", (...), in float32 at least.

        Examples:
            >>> head = mh.SoftmaxHead(16, 5)
            >>> head.loss(torch.randn(8, 16), torch.randint(5, (8,)), label_smoothing=0.1).backward()
        """
        check_reduction(reduction, denominator)
        options: LossOptions = {
            "sample_weight": sample_weight,
            "class_weight": class_weight,
            "pos_weight": pos_weight,
            "label_smoothing": label_smoothing,
            "ignore_index": ignore_index,
        }
        if not z_loss and (loss := ordinary_loss(self, features, target, options, reduction, denominator)) is not None:
            return loss

        def read_task(shape: torch.Size, route: Route) -> Task:
            return self._task(target, self._reader(shape, options, route), z_loss)

        features = checked_features(features, self.in_features)
        is_small = self._takes_dense_route(features)
        return row_values(self, features, read_task, is_small, reduction != "none").reduced(reduction, denominator)

    def loss_from_logits(
        self,
        logits: Tensor,
        target: Any,
        reduction: Reduction = "mean",
        *,
        z_loss: float = 0.0,
        denominator: Tensor | float | None = None,
        **options: Unpack[LossOptions],
    ) -> Tensor:
        """The same loss for logits that are at hand: `loss(x, y)` equals `loss_from_logits(head(x), y)`.

        Args:
            logits: (..., M), as `head(features)` gives them.
            target, reduction, z_loss, denominator, options: As in `loss`.

        Examples:
            >>> head = mh.SoftmaxHead(16, 5)
            >>> logits = head(torch.randn(8, 16))
            >>> head.loss_from_logits(logits, torch.randint(5, (8,)), label_smoothing=0.1).backward()
        """
        check_reduction(reduction, denominator)
        check_option_names(options)
        logits = as_tensor(logits, "logits")
        if logits.shape[-1:] != (self.out_features,):
            raise InputError(
                f"logits have shape {tuple(logits.shape)}; give this head's {self.out_features} for each row, in the "
                "last axis. For features, call head.loss."
            )
        if (
            not z_loss
            and can_inspect(logits)
            and (builtin := builtin_loss(self, target, logits.shape, logits, options))
        ):
            return builtin.of(logits, reduction, denominator)
        reader = TargetReader(logits.shape[:-1], self.num_classes, logits.device, options, "dense")
        return logit_values(self._task(target, reader, z_loss), logits).reduced(reduction, denominator)

    def task(
        self, target: Any, shape: tuple[int, ...], *, may_wait: bool = True, **options: Unpack[LossOptions]
    ) -> Task:
        """The target as the loss reads it: checked, flattened to N rows, and with each row's weight.

        Args:
            target, options: As in `loss`.
            shape: The leading shape (...) of the features.
            may_wait: If not, a bad value on CUDA fails on the device, as it does in `loss`.

        Examples:
            >>> mh.SoftmaxHead(16, 5).task(torch.tensor([[3, -100]]), (1, 2)).weight
            tensor([1., 0.])
        """
        check_option_names(options)
        route: Route = "bounded" if isinstance(target, LabelIndices) else "dense"
        return self._task(target, self._reader(tuple(shape), options, None if may_wait else route))

    # The distribution of `predict_proba`, with gradients and within the memory budget.

    def log_prob(
        self,
        features: Tensor,
        target: Any,
        *,
        temperature: float = 1.0,
        ignore_index: int = IGNORE_INDEX,
        return_entropy: bool = False,
    ) -> Any:
        """The log-probability of each row's target, in nats. For labels, that of the row's whole set.

        Args:
            features: (..., D).
            target, ignore_index: As in `loss`. An ignored row costs nothing, and gets 0.
            temperature: Divides the calibrated logits, as in `sample`.
            return_entropy: Whether to return `entropy` too, which then shares the matrix products.

        Returns:
            (...) in float32 at least, or a pair of that and the entropy (...).

        Examples:
            >>> head, tokens = mh.SoftmaxHead(16, 1000), torch.randint(1000, (2, 8))
            >>> log_probs, entropy = head.log_prob(torch.randn(2, 8, 16), tokens, return_entropy=True)
        """
        if target is None:
            raise InputError("target is None; give each row's class.")
        found = self._statistics(features, target, temperature, {"ignore_index": ignore_index}, return_entropy)
        log_probs = 0 - found.cross_entropy[..., 0]  # where a minus sign would give an ignored row -0
        return (log_probs, found.entropy[..., 0]) if return_entropy else log_probs

    def entropy(self, features: Tensor, *, temperature: float = 1.0) -> Tensor:
        """(...) for features (..., D): the entropy of each row's distribution in nats, with `temperature` as in
        `log_prob`. For labels, it is summed over them.

        Examples:
            >>> mh.SoftmaxHead(16, 1000).entropy(torch.randn(2, 8, 16)).mean().backward()
        """
        return self._statistics(features, None, temperature, {}, with_entropy=True).entropy[..., 0]

    def kl_div(
        self,
        features: Tensor,
        teacher: "Head",
        teacher_features: Tensor,
        reduction: Reduction = "mean",
        *,
        temperature: float = 1.0,
        sample_weight: Any = None,
        denominator: Tensor | float | None = None,
    ) -> Tensor:
        """KL(teacher ‖ this head), in nats. The teacher gets no gradient, and is scored a block of rows at a time.

        Args:
            features: (..., D).
            teacher: A head with the same classes.
            teacher_features: (..., the teacher's D).
            temperature: Divides the calibrated logits of both. The result is not multiplied by its square.
            reduction, sample_weight, denominator: As in `loss`. A row of weight 0 costs nothing.

        Examples:
            >>> student, teacher = mh.SoftmaxHead(16, 1000), mh.SoftmaxHead(64, 1000)
            >>> student.kl_div(torch.randn(8, 16), teacher, torch.randn(8, 64), temperature=2).backward()
        """
        check_reduction(reduction, denominator)
        logits = Logits(self.predictor(), temperature)

        def read_task(shape: torch.Size, route: Route) -> Task:
            reader = self._reader(shape, {"sample_weight": sample_weight}, route)
            return divergence_task(logits, teacher, teacher_features, reader)

        return self._distribution_values(features, read_task, reduction != "none").reduced(reduction, denominator)

    # Predictions.

    def predict(self, features: Tensor) -> Tensor:
        """Class indices (...) for features (..., D). From a multi-label head, booleans (..., K).

        Examples:
            >>> mh.SoftmaxHead(16, 5).predict(torch.randn(8, 16)).shape
            torch.Size([8])
        """
        return read_scores(self, features, self.predictor().decide)

    def predict_proba(self, features: Tensor) -> Tensor:
        """Probabilities (..., K) for features (..., D), calibrated if the head is.

        Examples:
            >>> mh.SoftmaxHead(16, 5).predict_proba(torch.randn(8, 16)).shape
            torch.Size([8, 5])
        """
        return read_scores(self, features, self.predictor().probabilities)

    def predict_top_k(self, features: Tensor, k: int) -> TopK:
        """The probabilities and the indices, each (..., k), of the k likeliest classes, best first. No N × K table
        is made.

        Examples:
            >>> probabilities, classes = mh.SoftmaxHead(16, 50_000).predict_top_k(torch.randn(8, 16), 3)
        """
        if not 1 <= k <= self.num_classes:
            raise InputError(f"k is {k}; give a number from 1 to {self.num_classes}.")
        predictor = self.predictor()
        both = read_scores(
            self,
            features,
            lambda scores: _paired(predictor.top_k(scores, k)),
            lambda shard, scores: _paired(predictor.top_k_of_shards(shard, scores, k)),
        )
        like = first_parameter(self)
        return TopK(both[..., 0].to(at_least_float32(like.dtype)).to(like.device), both[..., 1].long().to(like.device))

    def log_probabilities(self, scores: Tensor) -> Tensor:
        """Calibrated log-probabilities (..., K) for raw scores (..., M). Unlike the predictions, they have gradients.

        Examples:
            >>> head = mh.SoftmaxHead(16, 5)
            >>> head.log_probabilities(head(torch.randn(8, 16))).requires_grad
            True
        """
        return self.predictor().log_probabilities(scores)

    def predictor(self, calibration: Calibration | None = None, *, before: str | None = None) -> Predictor:
        """What turns raw scores (..., M) into probabilities and predictions. Make one for each use.

        Args:
            calibration: The values to apply in place of the head's own. `Calibration()` applies none.
            before: The name of a step, such as "cutoffs". Only the head's values of the earlier steps are applied.

        Examples:
            >>> mh.SoftmaxHead(16, 3).predictor().decide(torch.tensor([[0.0, 2.0, 1.0]]))
            tensor([1])
        """
        kind = LabelPredictor if self.multilabel else ClassPredictor
        return kind(self, self._calibration(before) if calibration is None else calibration)

    def scoring(self, features: Any, target: Any = None) -> Scoring:
        """The rows of `features` (..., D), ready to be scored a block at a time, with any `target` beside them.

        Examples:
            >>> [tuple(scores.shape) for rows, scores in mh.SoftmaxHead(16, 5).scoring(torch.randn(8, 16)).blocks()]
            [(8, 5)]
        """
        return scoring_of(self, features, target)

    def extra_repr(self) -> str:
        shown = {"in_features": self.in_features, "num_classes": self.num_classes, "bias": self.bias is not None}
        return ", ".join(
            f"{name}={value!r}" for name, value in (shown | self._score_settings() | self.settings()).items()
        )

    # What a built-in head may change.

    def _takes_dense_route(self, features: Tensor) -> bool:
        return fits_whole(self, features.shape[:-1].numel(), features)

    def _with_z_loss(self, task: Task, strength: float) -> Task:
        raise InputError(
            f"z_loss holds a softmax's normaliser near 1, and {type(self).__name__} has none. Leave it out."
        )

    def _with_more_classes(self, rows: Tensor, count: int, gap: float) -> Tensor:
        """The weight or the bias for `count` more classes, whose scores are to be `gap` behind. The mean of the old
        scores is never ahead of the best of them, whatever the features."""
        if self.count_scores(self.num_classes + count) != len(rows) + count:
            raise InputError(
                f"{type(self).__name__} has no score for each class; build a larger one, and copy its rows."
            )
        new = torch.zeros_like(rows[0]) if self.multilabel else rows.mean(0)
        return torch.cat([rows, (new - gap).expand(count, *new.shape)])

    def _has_scores_for_logits(self) -> bool:
        """Whether an uncalibrated predictor's `logits` is known to change nothing."""
        return self.multilabel

    def _bytes_per_row(self) -> int:
        """The working memory that one row takes on its way from scores to probabilities."""
        return _READING_TABLES * table_bytes(self, 1)

    def _own_head(self) -> "Head":
        """A `Model` has this method too, and a wrapper such as that of `torch.compile` passes it on."""
        return self

    def _reader(self, shape: tuple[int, ...], options: LossOptions, route: Route | None) -> TargetReader:
        return TargetReader(shape, self.num_classes, first_parameter(self).device, options, route)

    def _task(self, target: Any, reader: TargetReader, z_loss: float = 0.0) -> Task:
        task = self.read_target(target, reader)
        reader.refuse_unread()
        return task if z_loss == 0 else self._with_z_loss(task, checked_not_negative(z_loss, "z_loss"))

    def _statistics(
        self, features: Tensor, target: Any, temperature: float, options: LossOptions, with_entropy: bool
    ) -> Statistics:
        logits = Logits(self.predictor(), temperature)

        def read_task(shape: torch.Size, route: Route) -> Task:
            return statistics_task(logits, target, self._reader(shape, options, route), with_entropy)

        return Statistics.of(self._distribution_values(features, read_task, summed=False).shaped())

    def _distribution_values(self, features: Any, read_task: TaskReader, summed: bool) -> RowValues:
        features = checked_features(features, self.in_features)
        return row_values(self, features, read_task, fits_whole(self, TABLES * features.shape[:-1].numel()), summed)


def _paired(top: TopK) -> Tensor:
    return torch.stack([as_float64(top.probabilities), as_float64(top.indices)], -1)
