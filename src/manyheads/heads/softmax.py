"""One score for each class, all in competition."""

from typing import Any

from torch import Tensor

from manyheads.heads.multi_class import MultiClassHead
from manyheads.losses import builtin
from manyheads.losses.rules import CrossEntropy
from manyheads.losses.targets import TargetReader
from manyheads.losses.tasks import Task


class SoftmaxHead(MultiClassHead):
    """p = softmax(Wx + b), trained by cross-entropy. The prediction is the largest score.

    Args:
        in_features: D. Features have shape (..., D).
        num_classes: K. Scores and probabilities have shape (..., K).
        bias, device, dtype, memory_budget, logit_scale, softcap: As in `Head`.

    Examples:
        >>> head, features = mh.SoftmaxHead(16, 5), torch.randn(8, 16)
        >>> head.loss(features, torch.randint(5, (8,))).backward()
        >>> head.predict_proba(features).shape
        torch.Size([8, 5])
    """

    @builtin.equals(builtin.cross_entropy)
    def read_target(self, target: Any, reader: TargetReader) -> Task:
        reader.refuse("pos_weight", "a softmax has no yes-or-no scores; use class_weight.")
        return Task(CrossEntropy(reader.smoothing()), *reader.classes(target), self.num_classes)

    def evidence(self, tempered: Tensor) -> Tensor:
        return tempered

    def _with_z_loss(self, task: Task, strength: float) -> Task:
        return task.shaped(z_loss=strength)

    def _has_scores_for_logits(self) -> bool:
        return type(self).evidence is SoftmaxHead.evidence
