"""What only a real GPU can show. scripts/gpu-check runs these, and the other tests that are marked `cuda`."""

import pytest
import torch
from helpers import blobs, near
from torch.nn import functional

import manyheads as mh
from manyheads._utils import products
from manyheads.heads import HEADS

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("error:compiling the loss")]


def replayed(work):
    """What `work` gives when a CUDA graph of it is replayed. Any wait for the device fails the capture."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            work()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        results = work()
    graph.replay()
    return results


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("name", HEADS)
def test_a_cuda_graph_captures_a_step(name, is_weighted):
    head = HEADS[name](5, 4, device="cuda")
    features, target = (part.cuda() for part in blobs(multilabel=head.multilabel))
    target = target.long().index_fill(0, torch.tensor(3, device="cuda"), -100)
    options = {"sample_weight": torch.rand(200, device="cuda")} if is_weighted else {}

    def step():
        loss = head.loss(features, target, **options)
        return loss.detach(), *torch.autograd.grad(loss, head.weight)

    for found, expected in zip(replayed(step), step(), strict=True):
        near(found, expected, 1e-4)


@pytest.mark.parametrize("method", mh.METHODS)
def test_a_cuda_graph_captures_calibrated_predictions(method):
    head, features = mh.METHODS[method](5, 4, device="cuda"), torch.randn(9, 5, device="cuda")
    head.temperature = 2.0

    def predictions():
        return head.predict(features), head.predict_proba(features), *head.predict_top_k(features, 2)

    for found, expected in zip(replayed(predictions), predictions(), strict=True):
        near(found, expected, 1e-6)


@pytest.mark.parametrize("classes", [50_257, 128_256])
def test_a_large_loss_is_compiled_by_default_and_keeps_to_its_budget(classes):
    head = mh.SoftmaxHead(64, classes, False, "cuda", torch.bfloat16, memory_budget=2**28)
    features = torch.randn(4096, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    target, leaves = torch.randint(classes, (4096,), device="cuda"), [features, head.weight]
    head.loss(features, target)  # which compiles
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with torch.profiler.profile() as profile:
        found = torch.autograd.grad(head.loss(features, target), leaves)
    assert torch.cuda.max_memory_allocated() - before <= 1.05 * 2**28 + 3 * head.weight.nbytes
    assert any("triton" in event.name for event in profile.events())
    exact = functional.cross_entropy(features.float() @ head.weight.float().T, target)
    for own, expected in zip(found, torch.autograd.grad(exact, leaves), strict=True):
        assert (own - expected).float().norm() < 0.02 * expected.float().norm()


def test_half_precision_products_add_up_in_float32():
    left, right = (torch.randn(shape, device="cuda").bfloat16() for shape in ((300, 64), (300, 40)))
    total = products.add_product(torch.ones(64, 40, device="cuda"), left.T, right)
    is_direct = products._accumulates_in_float32(left.device, left.dtype)
    assert is_direct or torch.cuda.get_device_capability() < (8, 0)
    near(total, 1 + left.double().T @ right.double(), 1e-3 if is_direct else 0.5)


@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize("method", mh.METHODS)
def test_a_fit_under_deterministic_algorithms(method, is_sparse, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    head = mh.METHODS[method](60, 6, device="cuda")
    features, target = blobs(30_000, 60, 6, multilabel=head.multilabel, distance=0.3)
    features = features.relu().to_sparse_csr() if is_sparse else features
    torch.use_deterministic_algorithms(True)
    try:
        assert mh.fit(head, features, target, l2=1e-3).converged
        mh.calibrate(head, features, target)
    finally:
        torch.use_deterministic_algorithms(False)
