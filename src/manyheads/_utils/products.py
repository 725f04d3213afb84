"""Matrix products by the quickest kernel at hand.

In float32, torch's own product on a CPU calls MKL. torch ships oneDNN too, which is up to three times as fast where one
side is thin, and twice as fast at any shape on an AMD processor with AVX-512, which MKL leaves unused.
"""

import math
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import functional

from manyheads._utils.devices import can_read, is_eager
from manyheads._utils.matrix import csr, empty_table, is_plain, is_sparse, upcast

# oneDNN compiles a kernel for each new shape, in about half a millisecond. A product of `_ANY_SHAPE` multiplications
# repays that at once. Smaller ones must recur, as those of a fit do, and those of a batch with a round number of rows.
_ANY_SHAPE, _RECURRING_BATCH, _RECURRING_PASS = 2**27, 2**23, 2**20
_ROUND_ROWS, _PASS_ENTRIES = 32, 2**19
_ONEDNN_GRAM = 192  # columns, below which one batched product is quicker than a product for each
# oneDNN writes only to new memory, and copies a transposed operand. Tiles of this side keep both in the cache.
_TILE = 1024
_MKL_COLUMNS = 2048  # products of this many are up to 1.3 times as fast as one of tens of thousands
_HAS_ONEDNN = (
    torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    and hasattr(torch.ops.mkldnn, "_linear_pointwise")
)
_IS_AMD_WITH_AVX512 = (
    torch.backends.cpu.get_cpu_capability() == "AVX512" and "AMD" in torch.cpu.get_capabilities()["cpu_name"]
)
# Such as a FLOP counter, or that of `make_fx`. They know only torch's public operators.
_dispatch_modes = torch._C._len_torch_dispatch_stack
_FEW_ENTRIES = 8  # times fewer than the columns
_FEWEST_IN_A_GROUP = 16


def linear(features: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`torch.nn.functional.linear` for dense features, with all of its derivatives."""
    if is_compiling() or features.numel() * weight.shape[0] < _RECURRING_BATCH or not is_eager():
        return functional.linear(features, weight, bias)
    if features.ndim > 2 and _is_a_feature_map(features, weight):
        return _linear_of_a_feature_map(features, weight, bias)
    if _prefers_onednn(features, weight):
        return onednn_linear(features, weight, bias)
    return functional.linear(features, weight, bias)


def onednn_linear(features: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `linear`, by oneDNN wherever that can take the operands."""
    if not _can_use_onednn(features, weight) or torch.is_autocast_enabled("cpu") or not _is_bias_for(weight, bias):
        return functional.linear(features, weight, bias)
    scores = _OneDnnLinear.apply(features.reshape(-1, features.shape[-1]), weight, bias)
    return scores.view(*features.shape[:-1], weight.shape[0])


def write_product(out: Tensor, left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """`out.copy_(left @ right.T + bias)` for matrices, with no gradient and no temporary of the size of `out`."""
    if _prefers_onednn(left, right):
        return _write_by_onednn(out, left, right, bias)
    for columns in _tiles(len(right), _MKL_COLUMNS if out.is_cpu and left.layout == torch.strided else len(right)):
        if bias is None:
            torch.mm(left, right[columns].T, out=out[:, columns])
        else:
            torch.addmm(bias[columns], left, right[columns].T, out=out[:, columns])
    return out


def add_product(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """`total += left @ right` in the same way. The total may be in float32 where the others are in half precision."""
    if total.dtype == left.dtype:
        return _add_by_onednn(total, left, right) if _prefers_onednn(left, right) else total.addmm_(left, right)
    if _accumulates_in_float32(left.device, left.dtype):
        return torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    for rows in _tiles(len(total), _TILE if total.is_cpu else max(_TILE, len(total) // 8)):
        total[rows].add_(left[rows] @ right)
    return total


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, with no gradient."""
    return _matmul_by_onednn(left, right) if left.ndim == 2 and _prefers_onednn(left, right) else left @ right


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right.T` with no gradient, for the matrices of a fit, whose shapes recur in each pass."""
    return _onednn(left, right) if _suits_a_pass(left, right) else functional.linear(left, right)


def gram_matrices(samples: Tensor) -> Tensor:
    """`samples.mT @ samples` for a batch (B, n, r)."""
    if samples.shape[2] >= _ONEDNN_GRAM and _suits_a_pass(samples[0].T, samples[0].T):
        return torch.stack([_onednn(sample.T, sample.T) for sample in samples])
    return samples.mT @ samples


def sparse_product(table: Tensor, dense: Tensor) -> Tensor:
    """`table @ dense` for a CSR table. A bag of embeddings is the same product, and quicker for several columns."""
    if dense.shape[1] == 1 and table.is_cpu and torch.backends.mkl.is_available():
        return table.mv(dense[:, 0].contiguous())[:, None]
    return functional.embedding_bag(
        table.col_indices(),
        dense.contiguous(),
        table.crow_indices(),
        mode="sum",
        per_sample_weights=table.values(),
        include_last_offset=True,
    )


def sparse_transpose(table: Tensor) -> Tensor:
    """The transpose of a CSR table, as a CSR table. On a CPU, SciPy makes it twenty times as fast as torch."""
    if not table.is_cpu:
        return table.to_sparse_csc().t()
    from scipy.sparse import csr_array

    parts = (table.values().numpy(), table.col_indices().numpy(), table.crow_indices().numpy())
    by_column = csr_array(parts, shape=tuple(table.shape)).tocsc()
    starts, rows, values = map(torch.from_numpy, (by_column.indptr, by_column.indices, by_column.data))
    return csr(starts, rows, values, table.shape[0])


def _is_a_feature_map(features: Tensor, weight: Tensor) -> bool:
    """Whether the features are a view of (B, D, ...), with more channels and more pixels than there are scores."""
    if features.stride(-1) == 1 or not (is_plain(features) and is_plain(weight)):
        return False
    has_few_scores = len(weight) <= min(features.shape[-1], features.shape[1:-1].numel())
    return has_few_scores and features.movedim(-1, 1).is_contiguous()


def _linear_of_a_feature_map(features: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The channels of the scores are moved last, which copies less than moving those of the features."""
    scores = torch.bmm(weight.expand(len(features), -1, -1), features.movedim(-1, 1).flatten(2))
    scores = scores if bias is None else scores.add_(bias[:, None])
    return scores.mT.contiguous().view(*features.shape[:-1], weight.shape[0])


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(features, weight)
        ctx.save_for_forward(features, weight)
        if len(features) * len(weight) <= _TILE**2:
            return _onednn(features, weight, bias)
        scores = empty_table((len(features), len(weight)), weight.dtype, weight.device)
        return _write_by_onednn(scores, features, weight.contiguous(), bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (features, weight), needs = ctx.saved_tensors, ctx.needs_input_grad
        # Second derivatives and batches of gradients are left to torch's own product.
        is_plain = not torch.is_grad_enabled() and is_eager(gradient)
        multiply = _matmul_by_onednn if is_plain else torch.mm
        return (
            multiply(gradient, weight) if needs[0] else None,
            multiply(gradient.T, features) if needs[1] else None,
            gradient.sum(0) if needs[2] else None,
        )

    @staticmethod
    def jvp(ctx: Any, of_features: Tensor, of_weight: Tensor, of_bias: Tensor | None) -> Tensor:
        features, weight = ctx.saved_tensors
        return functional.linear(of_features, weight) + functional.linear(features, of_weight, of_bias)


def _write_by_onednn(out: Tensor, left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    for rows in _tiles(len(left), _TILE**2 // min(_TILE, len(right))):
        for columns in _tiles(len(right), _TILE):
            out[rows, columns] = _onednn(left[rows], right[columns], None if bias is None else bias[columns])
    return out


def _add_by_onednn(total: Tensor, left: Tensor, right: Tensor, is_empty: bool = False) -> Tensor:
    for rows in _tiles(len(left), _TILE):
        for inner in _tiles(len(right), _TILE):
            part = _onednn(left[rows, inner], right[inner].T)
            (total[rows].copy_ if is_empty and inner.start == 0 else total[rows].add_)(part)
    return total


def _matmul_by_onednn(left: Tensor, right: Tensor) -> Tensor:
    if max(left.shape) <= _TILE:
        return _onednn(left, right.T)
    return _add_by_onednn(empty_table((len(left), right.shape[1]), left.dtype, left.device), left, right, is_empty=True)


def _onednn(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """`left @ right.T + bias`. torch reaches oneDNN's product only by this private operator of `torch.compile`."""
    if not (_HAS_ONEDNN and torch.backends.mkldnn.enabled):
        return functional.linear(left, right, bias)
    # With gaps in `right` it takes a slow reference kernel, and it ignores the strides of a bias.
    right = right if _has_no_gaps(right) else right.contiguous()
    return torch.ops.mkldnn._linear_pointwise(left, right, None if bias is None else bias.contiguous(), "none", [], "")


def _can_use_onednn(left: Tensor, right: Tensor) -> bool:
    if not _HAS_ONEDNN or _dispatch_modes():
        return False
    return left.numel() > 0 and _is_plain_float32(left) and _is_plain_float32(right)


def _prefers_onednn(left: Tensor, right: Tensor) -> bool:
    rows = left.shape[:-1].numel()
    is_round = rows < _ROUND_ROWS or rows % _ROUND_ROWS == 0
    is_large = rows * right.numel() >= (_RECURRING_BATCH if is_round else _ANY_SHAPE)
    return is_large and _IS_AMD_WITH_AVX512 and _can_use_onednn(left, right)


def _suits_a_pass(left: Tensor, right: Tensor) -> bool:
    is_large = len(left) * right.numel() >= _RECURRING_PASS or max(left.numel(), right.numel()) >= _PASS_ENTRIES
    return is_large and right.numel() > 0 and _can_use_onednn(left, right) and _has_no_gaps(right)


def _is_plain_float32(tensor: Tensor) -> bool:
    return is_plain(tensor) and tensor.is_cpu and tensor.dtype == torch.float32


def _is_bias_for(weight: Tensor, bias: Tensor | None) -> bool:
    return bias is None or (_is_plain_float32(bias) and bias.shape == weight.shape[:1])


def _has_no_gaps(matrix: Tensor) -> bool:
    return matrix.is_contiguous() or matrix.T.is_contiguous()


def _tiles(count: int, length: int) -> list[slice]:
    """Unlike `slices`, all but the last have the same round length."""
    return [slice(start, start + length) for start in range(0, count, length)]


@cache
def _accumulates_in_float32(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the device can add a product in half precision straight into float32, as NVIDIA's since Ampere can."""
    half, total = torch.zeros(8, 8, dtype=dtype, device=device), torch.zeros(8, 8, dtype=torch.float32, device=device)
    try:
        torch.addmm(total, half, half, out_dtype=torch.float32, out=total)
    except (RuntimeError, TypeError):
        return False
    return True


def affine(features: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`linear`, for features of any type, and for sparse ones."""
    if not is_sparse(features):
        return linear(features if features.dtype == weight.dtype else features.to(product_dtype(weight)), weight, bias)
    dtype = product_dtype(weight)
    if _has_few_entries(features):
        # torch's product would copy the whole weight, of which a few texts touch little.
        columns, weight = features.col_indices(), weight.index_select(1, features.col_indices())
        features = csr(features.crow_indices(), torch.arange(len(columns)).to(columns), features.values(), len(columns))
    weight = upcast(weight)  # there are no sparse products in half precision
    with without_autocast(weight.device):
        scores = torch.sparse.mm(features.to(weight.dtype), weight.T)
    return (scores if bias is None else scores + bias).to(dtype)


def _has_few_entries(features: Tensor) -> bool:
    is_plain_csr = features.layout == torch.sparse_csr and not features.requires_grad
    return is_plain_csr and 0 < _FEW_ENTRIES * len(features.values()) < features.shape[1]


def soft_capped(scores: Tensor, cap: float | None, in_place: bool = False) -> Tensor:
    """Held smoothly within ±cap."""
    if cap is None:
        return scores
    return scores.div_(cap).tanh_().mul_(cap) if in_place else cap * (scores / cap).tanh()


def product_dtype(weight: Tensor) -> torch.dtype:
    """The type in which `linear` would multiply by this weight."""
    device = weight.device.type
    if device != "meta" and torch.is_autocast_enabled(device) and weight.dtype != torch.float64:
        return torch.get_autocast_dtype(device)
    return weight.dtype


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    return nullcontext() if device.type == "meta" else torch.autocast(device.type, enabled=False)


def best_first(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The values and the indices, each (..., k), of the largest in (..., K). NaN counts as the largest."""
    width = values.shape[-1]
    if is_eager() and (length := math.isqrt(width // k)) >= _FEWEST_IN_A_GROUP:
        return _among_the_best_groups(values, k, length)
    if k == 1:
        return values.max(-1, keepdim=True)
    if can_read(values):
        best, indices = values.topk(min(k + 1, width))
        if (best[..., :-1] > best[..., 1:]).all():
            return best[..., :k], indices[..., :k]
    # `topk` only finds the cut, and the lowest indices fill the last places.
    cut = values.topk(k).values[..., -1:]
    earliness = torch.arange(width, 0, -1, device=values.device, dtype=torch.int32)
    priority = torch.where((values > cut) | values.isnan(), earliness + width, torch.where(values == cut, earliness, 0))
    indices = priority.topk(k).indices
    best, order = values.gather(-1, indices).sort(descending=True, stable=True)
    return best, indices.gather(-1, order)


def _among_the_best_groups(values: Tensor, k: int, length: int) -> tuple[Tensor, Tensor]:
    """Cut a row into groups of this length. Its best k lie in the k groups with the best maxima, or in the few values
    that are left over. A maximum is many times quicker to find than a selection."""
    width = values.shape[-1]
    even = width - width % length
    maxima = values[..., :even].unflatten(-1, (-1, length)).amax(-1)
    groups = best_first(maxima, k)[1].sort().values
    members = torch.arange(length, device=values.device).add(groups[..., None], alpha=length).flatten(-2)
    left_over = torch.arange(even, width, device=values.device).expand(*values.shape[:-1], -1)
    candidates = torch.cat([members, left_over], -1)
    best, places = best_first(values.gather(-1, candidates), k)
    return best, candidates.gather(-1, places)
