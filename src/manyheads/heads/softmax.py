"""One score for each class, all in competition."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from manyheads.heads.multi_class import ClassPredictor, MultiClassHead
from manyheads.losses.rules import CrossEntropy
from manyheads.losses.shaped import WithZLoss
from manyheads.losses.targets import TargetReader
from manyheads.losses.tasks import Task


class SoftmaxPredictor(ClassPredictor):
    @property
    def logits_are_scores(self) -> bool:
        temperature, shift = self.calibration.temperature, self.calibration.prior_shift
        is_uncalibrated = not isinstance(temperature, Tensor) and temperature == 1 and shift is None
        return is_uncalibrated and type(self.head).evidence is SoftmaxHead.evidence


class SoftmaxHead(MultiClassHead):
    """p = softmax(Wx + b), trained by cross-entropy. The prediction is the largest score.

    Args:
        in_features: D. Features have shape (..., D).
        num_classes: K. Scores and probabilities have shape (..., K).
        bias, device, dtype, memory_budget, logit_scale, softcap: As in `Head`.

    Example:
        >>> head, features = mh.SoftmaxHead(16, 5), torch.randn(8, 16)
        >>> head.loss(features, torch.randint(5, (8,))).backward()
        >>> head.predict_proba(features).shape
        torch.Size([8, 5])
    """

    predictor_class = SoftmaxPredictor

    def read_target(self, target: Any, reader: TargetReader) -> Task:
        reader.refuse("pos_weight", "a softmax has no yes-or-no scores; use class_weight.")
        return Task(CrossEntropy(reader.smoothing()), *reader.classes(target), self.num_classes)

    def evidence(self, tempered: Tensor) -> Tensor:
        return tempered

    def _with_z_loss(self, task: Task, strength: float) -> Task:
        return replace(task, loss=WithZLoss(task.loss, strength))
