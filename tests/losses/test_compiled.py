"""The compiled kernel of the bounded loss, against dense autograd in float64. On a CPU the tests switch it on."""

import copy
import runpy

import pytest
import torch
from helpers import ROOT, near
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import manyheads as mh
from manyheads.losses import compiled, fused
from manyheads.losses.rules import CrossEntropy
from manyheads.losses.tasks import Task

WIDTH, CLASSES, BUDGET = 16, 203, 60_000
pytestmark = pytest.mark.filterwarnings("error:compiling the loss")


@pytest.fixture(autouse=True)
def graphs(monkeypatch):
    """Those that reach the compiler."""
    found, inductor = [], torch._inductor.compile
    monkeypatch.setattr(fused, "is_worth_compiling", lambda device, scores: True)
    monkeypatch.setattr(compiled, "_failed", set())
    monkeypatch.setattr(
        torch._inductor, "compile", lambda graph, inputs: found.append(graph) or inductor(graph, inputs)
    )
    torch.compiler.reset()
    return found


class Hinge:
    def pointwise(self, scores, target):
        return (1 + scores - scores.gather(-1, target[:, None])).relu().square()


def head_with(loss):
    class Own(mh.SoftmaxHead):
        def read_target(self, target, reader):
            return Task(loss, *reader.classes(target), self.num_classes)

    return Own(WIDTH, CLASSES, memory_budget=BUDGET)


def assert_as_dense(head, value_of, rows=100, device="cpu", tolerance=1e-4):
    features, target = torch.randn(rows, WIDTH, device=device), torch.randint(CLASSES, (rows,), device=device)
    target[::7] = -100
    exact, results = copy.deepcopy(head.to(device)).double(), []
    exact.memory_budget = 2**40
    for one in (head, exact):
        leaf = features.to(head.weight.dtype).to(one.weight.dtype).requires_grad_()
        value = value_of(one, leaf, target).sum()
        results.append([value, *torch.autograd.grad(value, [leaf, *one.parameters()])])
    for found, expected in zip(*results, strict=True):
        assert (found - expected).norm() <= tolerance * expected.norm()


def loss(head, features, target, **options):
    return head.loss(features, mh.LabelIndices(target[:, None]) if head.multilabel else target, **options)


def divergence(head, features, target):
    teacher = copy.deepcopy(head)
    teacher.temperature = 3.0
    return head.kl_div(features, teacher, features.detach().flip(1), sample_weight=target >= 0)


CASES = {
    "softmax": (mh.SoftmaxHead, {}, loss),
    "soft-cap and z-loss": (
        mh.SoftmaxHead,
        {"softcap": 2},
        lambda *given: loss(*given, z_loss=0.1, label_smoothing=0.1),
    ),
    "sigmoid": (mh.MultiLabelHead, {}, loss),
    "focal": (mh.FocalHead, {}, loss),
    "margin": (mh.CosineHead, {"scale": 8}, loss),
    "log_prob": (mh.SoftmaxHead, {}, lambda head, x, y: sum(head.log_prob(x, y, temperature=0.7, return_entropy=True))),
    "kl_div": (mh.SoftmaxHead, {}, divergence),
}


@pytest.mark.parametrize("case", CASES)
def test_each_loss_is_compiled_and_equals_dense_autograd(case, graphs, device):
    kind, options, value_of = CASES[case]
    assert_as_dense(kind(WIDTH, CLASSES, memory_budget=BUDGET, **options), value_of, device=device)
    assert graphs


def test_a_loss_of_ones_own_is_compiled_too(graphs, device):
    assert_as_dense(head_with(Hinge()), loss, device=device)
    assert len(graphs) == 1


def test_a_new_batch_size_compiles_nothing(graphs, device):
    head = mh.SoftmaxHead(WIDTH, CLASSES, dtype=torch.bfloat16, memory_budget=BUDGET // 2)
    for rows in (100, CLASSES, WIDTH * 3, 31, 777):
        assert_as_dense(head, loss, rows, device, tolerance=0.02)
        head.loss(torch.randn(rows, WIDTH, device=device), torch.zeros(rows, dtype=torch.long, device=device))
    assert len(graphs) == 1


def test_under_checkpointing_and_inside_a_compiled_model(graphs):
    head = mh.SoftmaxHead(WIDTH, CLASSES, memory_budget=BUDGET)
    assert_as_dense(head, lambda *given: checkpoint(loss, *given, use_reentrant=False))
    assert_as_dense(head, torch.compile(loss, backend="eager"))
    assert len(graphs) == 1


def test_a_compiler_that_fails_warns_once(monkeypatch):
    monkeypatch.setattr(torch._inductor, "compile", lambda *_: 1 / 0)
    head = mh.SoftmaxHead(WIDTH, CLASSES, memory_budget=BUDGET)
    with pytest.warns(RuntimeWarning, match="compiling the loss failed.*division by zero") as caught:
        assert_as_dense(head, loss)
    assert len([one for one in caught if one.category is RuntimeWarning]) == 1
    assert_as_dense(head, loss)


@pytest.mark.parametrize("output", [0, 1], ids=["loss", "gradient"])
def test_a_kernel_with_wrong_numbers_is_never_used(output, monkeypatch):
    def inductor(graph, inputs):
        return lambda *given: [one * (1.01 if place == output else 1) for place, one in enumerate(graph(*given))]

    monkeypatch.setattr(torch._inductor, "compile", inductor)
    with pytest.warns(RuntimeWarning, match="other numbers"):
        assert_as_dense(mh.SoftmaxHead(WIDTH, CLASSES, memory_budget=BUDGET), loss)


def test_a_loss_that_cannot_be_traced_stays_eager_alone(graphs):
    class Branching(Hinge):
        def pointwise(self, scores, target):
            return super().pointwise(scores, target) if scores.sum().isfinite() else scores

    with pytest.warns(RuntimeWarning, match="compiling the loss failed"):
        assert_as_dense(head_with(Branching()), loss)
    assert compiled.can_compile(CrossEntropy(), 2)


def test_with_the_compiler_switched_off_it_is_eager_in_silence(graphs):
    head, features, target = (
        mh.SoftmaxHead(WIDTH, CLASSES, memory_budget=BUDGET),
        torch.randn(90, WIDTH),
        torch.arange(90),
    )
    with torch.compiler.set_stance("force_eager"):
        near(head.loss(features, target), functional.cross_entropy(head(features), target), 1e-5)
    assert not graphs


@pytest.fixture
def traffic(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts" / "benchmarks")
    return runpy.run_path(str(ROOT / "scripts" / "benchmarks" / "traffic.py"))


@pytest.mark.parametrize(("name", "most"), [("softmax", 12), ("sigmoid", 12), ("softmax, soft-cap and z-loss", 20)])
def test_the_bytes_that_a_logit_moves_on_a_gpu(name, most, traffic):
    around = traffic["walk_traffic"](name, is_compiled=True).bytes / (traffic["ROWS"] * traffic["CLASSES"])
    assert (inside := traffic["kernel_bytes"](name)) >= 4  # a read and a write
    assert around + inside <= most


@pytest.mark.parametrize("summed", [True, False])
@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("name", ["softmax", "sigmoid", "softmax, soft-cap and z-loss", "focal"])
def test_a_gpu_keeps_to_its_budget(name, is_compiled, summed, traffic):
    """With so few features, nearly all of the memory is scores."""
    peak = traffic["walk_traffic"](name, is_compiled, rows=8192, width=8, summed=summed).peak
    assert 2**29 < peak <= 1.02 * 2**30


@pytest.mark.parametrize("summed", [True, False])
@pytest.mark.parametrize("classes", [151_936, 50_257])
def test_a_gpus_products_start_on_round_addresses(classes, summed, traffic):
    found = traffic["walk_traffic"](
        "softmax", True, rows=5000, width=4096, classes=classes, budget=2**29, summed=summed
    )
    operands = found.operands_of_products
    assert len(operands) > 6
    assert all(offset % 8 == 0 and max(strides) % 8 == 0 for _, strides, offset in operands)
    assert classes % 8 or all(size % 8 == 0 for shape, _, _ in operands for size in shape)
