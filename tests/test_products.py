import copy

import pytest
import torch
from helpers import Operators, blobs, near
from torch.nn import functional

import manyheads as mh
from manyheads._utils import products
from manyheads._utils.products import gram_matrices, product, sparse_product, sparse_transpose

LAYOUTS = {
    "rows": lambda table: table,
    "columns": lambda table: table.T.contiguous().T,
    "strided": lambda table: torch.cat([table, table], 1)[:, : table.shape[1]],
}


@pytest.fixture(autouse=True)
def _watch_unnoticed(monkeypatch):
    monkeypatch.setattr("manyheads._utils.products._dispatch_modes", lambda: 0)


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


@pytest.fixture
def on_onednn(monkeypatch):
    """For any product on any x86 processor, in small tiles."""
    if not products._HAS_ONEDNN:
        pytest.skip("this torch has no oneDNN for this processor")
    for name, value in {"_IS_AMD_WITH_AVX512": True, "_RECURRING_BATCH": 1, "_ANY_SHAPE": 1, "_TILE": 16}.items():
        monkeypatch.setattr(products, name, value)


def test_the_private_operator_is_there_and_can_be_done_without(monkeypatch):
    left, right = torch.randn(300, 100), torch.randn(200, 100)
    if torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        with Operators() as seen:
            product(left, right)
        assert seen.names == ["_linear_pointwise"]
    monkeypatch.setattr(products, "_HAS_ONEDNN", False)
    with Operators() as seen:
        found = products._onednn(left, right)
    assert seen.names == ["mm"]
    near(found, left.double() @ right.double().T, 1e-4)


@pytest.mark.parametrize("seed", range(30))
def test_linear_by_onednn_in_any_shape_and_layout(seed, on_onednn):
    torch.manual_seed(seed)
    rows, width, classes = (int(torch.randint(1, 50, ())) for _ in range(3))
    features, weight = (
        list(LAYOUTS.values())[seed // place % 3](torch.randn(count, width)).requires_grad_()
        for place, count in ((1, rows), (3, classes))
    )
    leaves = [features, weight, *[torch.randn(2 * classes)[::2].requires_grad_()] * (seed % 2)]
    with Operators() as seen:
        scores = products.linear(features, weight, leaves[2] if seed % 2 else None)
    assert "_linear_pointwise" in seen.names
    exact = functional.linear(*(one.double() for one in leaves))
    near(scores, exact, 1e-4)
    for reduce in (torch.sum, lambda table: table.sin().sum()):  # the first has a gradient with no strides
        gradients = (torch.autograd.grad(reduce(one), leaves, retain_graph=True) for one in (scores, exact))
        for found, expected in zip(*gradients, strict=True):
            near(found, expected, 1e-3)


def test_linear_by_onednn_has_every_kind_of_derivative(on_onednn):
    operands = torch.randn(2, 10, 5), torch.randn(20, 5), torch.randn(20)

    def derivatives(linear):
        def value(*given):
            return linear(*given).div_(2).sin().sum()

        with torch.autograd.forward_ad.dual_level():
            dual = torch.autograd.forward_ad.make_dual(operands[0], torch.ones(2, 10, 5))
            slope = torch.autograd.forward_ad.unpack_dual(linear(dual, *operands[1:])).tangent
        with torch.autocast("cpu"):
            assert linear(*operands).dtype == torch.bfloat16
        return [
            slope,
            *torch.autograd.functional.hvp(value, operands, operands)[1],
            *torch.autograd.functional.jacobian(linear, operands, vectorize=True),
            torch.func.grad(value)(*operands),
        ]

    for found, expected in zip(derivatives(products.linear), derivatives(functional.linear), strict=True):
        near(found, expected, 1e-3)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("method", mh.METHODS)
def test_the_bounded_loss_by_onednn(method, reduction, on_onednn):
    head = mh.METHODS[method](20, 21, memory_budget=8000)
    features, target = blobs(300, 20, 21, multilabel=head.multilabel)
    exact, results = copy.deepcopy(head).double(), []
    exact.memory_budget = None
    for one in (head, exact):
        loss = one.loss(leaf := features.to(one.weight.dtype).requires_grad_(), target, reduction).sum()
        results.append([loss, *torch.autograd.grad(loss, [leaf, *one.parameters()])])
    for found, expected in zip(*results, strict=True):
        assert (found - expected).norm() < 1e-5 * expected.norm()
