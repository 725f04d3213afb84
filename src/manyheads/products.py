"""Matrix products by the quickest kernel at hand."""

import torch
from torch import Tensor
from torch.nn import functional

from manyheads.matrix import csr

# oneDNN compiles a kernel for each new shape, in about half a millisecond. Smaller products do not repay that.
_ONEDNN_MULTIPLICATIONS, _ONEDNN_ENTRIES = 2**20, 2**19
_ONEDNN_GRAM = 192  # columns, below which one batched product is quicker than a product for each
_HAS_ONEDNN = (
    torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    and hasattr(torch.ops.mkldnn, "_linear_pointwise")
)


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right.T` for matrices, with no gradient.

    In float32, torch's own product calls MKL, and oneDNN is up to three times as fast. torch ships it, but reaches it
    only by the operator of `torch.compile`.
    """
    if left.dtype == right.dtype == torch.float32 and right.is_cpu and _suits_onednn(left, right):
        return torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")
    return functional.linear(left, right)


def gram_matrices(samples: Tensor) -> Tensor:
    """`samples.mT @ samples` for a batch (B, n, r)."""
    if (
        samples.dtype == torch.float32
        and samples.shape[2] >= _ONEDNN_GRAM
        and _suits_onednn(samples[0].T, samples[0].T)
    ):
        return torch.stack([product(sample.T, sample.T) for sample in samples])
    return samples.mT @ samples


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    multiplications, entries = left.shape[0] * right.numel(), max(left.numel(), right.numel())
    is_large = multiplications >= _ONEDNN_MULTIPLICATIONS or (multiplications > 0 and entries >= _ONEDNN_ENTRIES)
    if not (is_large and _HAS_ONEDNN and left.is_cpu and torch.backends.mkldnn.enabled):
        return False
    return right.is_contiguous() or right.T.is_contiguous()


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
