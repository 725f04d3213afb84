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

    Example:
        >>> head, features = mh.SoftmaxHead(16, 5), torch.randn(8, 16)
        >>> head.loss(features, torch.randint(5, (8,))).backward()
        >>> head.predict_proba(features).shape
        torch.Size([8, 5])
    """

    def read_target(self, target: Any, reader: TargetReader) -> Task:
        reader.refuse("pos_weight", "a softmax has no yes-or-no scores; use class_weight.")
        return Task(CrossEntropy(reader.smoothing()), *reader.classes(target), self.num_classes)

    def evidence(self, tempered: Tensor) -> Tensor:
        return tempered

    def _with_z_loss(self, task: Task, strength: float) -> Task:
        return task.shaped(z_loss=strength)

    def _builtin_loss(self, target: Any, reader: TargetReader) -> builtin.BuiltinLoss | None:
        return builtin.cross_entropy(target, reader) if self._reads_target_as(SoftmaxHead) else None

    def _has_scores_for_logits(self) -> bool:
        return type(self).evidence is SoftmaxHead.evidence
