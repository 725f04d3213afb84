"""A head is one affine map from features to scores, and a rule for reading the scores as classes."""

from manyheads.heads.base import Head
from manyheads.heads.multi_class import MultiClassHead
from manyheads.heads.multi_label import MultiLabelHead
from manyheads.heads.one_vs_one import OneVsOneHead
from manyheads.heads.one_vs_rest import OneVsRestHead
from manyheads.heads.softmax import SoftmaxHead

METHODS: dict[str, type[Head]] = {
    "softmax": SoftmaxHead,
    "ovr": OneVsRestHead,
    "ovo": OneVsOneHead,
    "multilabel": MultiLabelHead,
}

__all__ = ["METHODS", "Head", "MultiClassHead", "MultiLabelHead", "OneVsOneHead", "OneVsRestHead", "SoftmaxHead"]
