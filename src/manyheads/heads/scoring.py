"""A function of a head's scores, such as a prediction, for any number of rows."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from manyheads.heads.blocks import budget_of, map_scores
from manyheads.heads.calibrated import CalibratedLinear
from manyheads.heads.class_shards import ClassShard, all_rows
from manyheads.heads.fitted import Calibration
from manyheads.heads.linear import checked_features, first_parameter
from manyheads.heads.sharding import in_one_forward_pass, is_sharded
from manyheads.memory import rows_within
from manyheads.tracing import can_inspect


def block_rows(head: CalibratedLinear) -> int:
    """How many rows can be scored and read at once."""
    return rows_within(budget_of(head), head.predictor_class(head, Calibration()).bytes_per_row())


def read_scores(
    head: CalibratedLinear,
    features: Any,
    function: Callable[[Tensor], Tensor],
    of_shard: Callable[[ClassShard, Tensor], Tensor] | None = None,
) -> Tensor:
    """`function(head(features))` with no gradient, within the memory budget. A traced graph takes the batch whole.

    If the weight is sharded over the classes, each block's scores are gathered, unless `of_shard` can do without.
    """
    features = checked_features(features, head.in_features)
    if not can_inspect(features) and not is_sharded(first_parameter(head)):
        return function(head(features).detach())
    most = block_rows(head)

    def read(whole: CalibratedLinear, rows: Tensor) -> Tensor:
        if not is_sharded(first_parameter(whole)):
            return map_scores(whole, rows, function, most)
        shard = ClassShard(whole)
        join = of_shard or (lambda _, scores: function(shard.side_by_side(scores, shard.sizes)))
        return map_scores(shard.head, shard.shared(rows), lambda scores: join(shard, scores), most)

    with torch.no_grad():
        return in_one_forward_pass(head, read, all_rows(head, features))
