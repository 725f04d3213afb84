"""A head is one affine map from features to scores, and a rule for reading the scores as classes."""

from manyheads.heads.base import Head
from manyheads.heads.cosine import CosineHead
from manyheads.heads.focal import AsymmetricHead, FocalHead
from manyheads.heads.hosts import watch_for_hosts
from manyheads.heads.multi_class import MultiClassHead
from manyheads.heads.multi_label import MultiLabelHead
from manyheads.heads.one_vs_one import OneVsOneHead
from manyheads.heads.one_vs_rest import OneVsRestHead
from manyheads.heads.softmax import SoftmaxHead

watch_for_hosts()

# Those that the exact fit solves.
METHODS: dict[str, type[Head]] = {
    "softmax": SoftmaxHead,
    "ovr": OneVsRestHead,
    "ovo": OneVsOneHead,
    "multilabel": MultiLabelHead,
}
HEADS: dict[str, type[Head]] = METHODS | {"cosine": CosineHead, "focal": FocalHead, "asymmetric": AsymmetricHead}

__all__ = [
    "HEADS",
    "METHODS",
    "AsymmetricHead",
    "CosineHead",
    "FocalHead",
    "Head",
    "MultiClassHead",
    "MultiLabelHead",
    "OneVsOneHead",
    "OneVsRestHead",
    "SoftmaxHead",
]
