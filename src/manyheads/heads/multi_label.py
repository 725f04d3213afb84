"""One yes-or-no model for each label, where a row may have any number of labels."""

from typing import Any

from torch import Tensor

from manyheads.heads.base import Head
from manyheads.losses import builtin
from manyheads.losses.rules import BinaryCrossEntropy
from manyheads.losses.targets import TargetReader
from manyheads.losses.tasks import LabelTask, Task


class MultiLabelHead(Head):
    """K independent logistic regressions. A label is predicted where its probability is above its threshold.

    Args:
        in_features: D. Features have shape (..., D).
        num_classes: K, the number of labels. Scores, probabilities and predictions have shape (..., K).
        bias, device, dtype, memory_budget, logit_scale, softcap: As in `Head`.

    Examples:
        >>> head, features = mh.MultiLabelHead(16, 3), torch.randn(2, 16)
        >>> head.loss(features, torch.tensor([[1, 0, 1], [0, 0, 0]])).backward()
        >>> head.predict(features).shape
        torch.Size([2, 3])
    """

    multilabel = True

    @property
    def thresholds(self) -> Tensor:
        """(K,): the probability above which each label is predicted. 0.5 until they are tuned or set.

        Examples:
            >>> head = mh.MultiLabelHead(16, 2)
            >>> head.thresholds = 0.3
            >>> head.thresholds[0] = 0.8
            >>> head.thresholds
            tensor([0.8000, 0.3000])
        """
        return self._editable("thresholds")

    @builtin.equals(builtin.binary_cross_entropy)
    def read_target(self, target: Any, reader: TargetReader) -> Task:
        reader.refuse("class_weight", "a multi-label row has no single class; use pos_weight or sample_weight.")
        table, weight, crisp = reader.labels(target)
        loss = BinaryCrossEntropy(reader.smoothing(), pos_weight=reader.pos_weight(), crisp=crisp)
        return LabelTask(loss, table, weight, self.num_classes)
