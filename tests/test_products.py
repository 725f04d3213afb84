import pytest
import torch
from helpers import near

from manyheads.products import gram_matrices, product, sparse_product, sparse_transpose

LAYOUTS = {
    "rows": lambda table: table,
    "columns": lambda table: table.T.contiguous().T,
    "strided": lambda table: torch.cat([table, table], 1)[:, : table.shape[1]],
}


@pytest.mark.parametrize("left", LAYOUTS)
@pytest.mark.parametrize("right", LAYOUTS)
@pytest.mark.parametrize("shape", [(1, 3000, 200), (3000, 1, 200), (70, 90, 300), (0, 3000, 200), (2, 3, 4)])
def test_a_product_is_right_in_any_layout(left, right, shape):
    one, other = torch.randn(shape[0], shape[2]), torch.randn(shape[1], shape[2])
    near(product(LAYOUTS[left](one), LAYOUTS[right](other)), one.double() @ other.double().T, 1e-4)


@pytest.mark.parametrize("width", [8, 200])
def test_gram_matrices(width):
    samples = torch.randn(3, 100, width)
    near(gram_matrices(samples), samples.double().mT @ samples.double(), 1e-3)


@pytest.mark.parametrize("columns", [1, 5])
def test_sparse_products(columns):
    table, dense = torch.randn(20, 30).relu(), torch.randn(20, columns)
    near(sparse_product(sparse_transpose(table.to_sparse_csr()), dense), table.T @ dense, 1e-5)
