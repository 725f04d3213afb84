"""A value for each row, found a shard of the classes at a time, against dense autograd."""

import pytest
import torch
from helpers import near, same_gradients
from torch.distributions import Categorical
from torch.nn.functional import cross_entropy

import manyheads as mh
from manyheads.losses.fused import Walk

WIDTH, CLASSES, ROWS, BUDGET = 96, 3101, 40, 2**17


@pytest.fixture(autouse=True)
def shards_are_walked(monkeypatch):
    widths, run = set(), Walk.run
    monkeypatch.setattr(Walk, "run", lambda walk, *given: widths.add(walk.task.width) or run(walk, *given))
    yield
    assert {1033, 1034} <= widths


def problem(dtype=torch.float64, **options):
    head = mh.SoftmaxHead(WIDTH, CLASSES, dtype=dtype, memory_budget=BUDGET, **options)
    target = torch.randint(CLASSES, (ROWS,))
    target[:7] = torch.tensor([0, 1032, 1033, 2066, 2067, CLASSES - 1, -100])  # the ends of each shard
    return head, (5 * torch.randn(ROWS, WIDTH, dtype=dtype)).requires_grad_(), target


@pytest.mark.parametrize("temperature", [1.0, 0.7])
@pytest.mark.parametrize("options", [{}, {"bias": False}, {"softcap": 3.0, "logit_scale": 0.5}], ids=str)
def test_log_prob_and_entropy(options, temperature):
    head, features, target = problem(**options)
    dense = Categorical(logits=head(features) / temperature)
    expected = torch.stack([dense.log_prob(target.clamp(min=0)), dense.entropy()]) * (target >= 0)
    found = torch.stack(head.log_prob(features, target, temperature=temperature, return_entropy=True))
    same_gradients(found, expected, features, *head.parameters())
    same_gradients(head.entropy(features, temperature=temperature), dense.entropy(), features, *head.parameters())


@pytest.mark.parametrize("softcap", [None, 3.0])
def test_row_losses_with_weights_and_a_z_loss(softcap):
    head, features, target = problem(softcap=softcap)
    weight, logits = torch.rand(ROWS).double() * (torch.rand(ROWS) < 0.8), head(features)
    plain = cross_entropy(logits, target, reduction="none") + 0.1 * logits.logsumexp(-1) ** 2 * (target >= 0)
    found = head.loss(features, target, "none", sample_weight=weight, z_loss=0.1)
    same_gradients(found, plain * weight, features, *head.parameters())
    with torch.no_grad():
        near(head.loss(features, target), cross_entropy(logits, target), 1e-12)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_shard_whose_classes_are_all_ruled_out(dtype):
    head, features, target = problem(dtype)
    head.bias.data[1000:2100], target = -torch.inf, torch.where((target >= 1000) & (target < 2100), 5, target)
    found, expected = head.log_prob(features, target), -cross_entropy(head(features), target, reduction="none")
    near(found, expected, 1e-5)
    gradients = (torch.autograd.grad(one.sum(), [features, head.weight]) for one in (found, expected))
    for ours, dense in zip(*gradients, strict=True):
        near(ours, dense, 1e-4)


def test_second_derivatives():
    head, features, target = problem()
    values = (head.log_prob(features, target), -cross_entropy(head(features), target, reduction="none"))
    found, expected = (torch.autograd.grad(one.exp().sum(), features, create_graph=True)[0] for one in values)
    same_gradients(found, expected, features, *head.parameters())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_error_is_that_of_the_dense_form(dtype):
    head, features, target = problem(dtype)
    exact = [one.detach().double().requires_grad_() for one in (features, head.weight, head.bias)]

    def results(losses, leaves):
        return [one.double() for one in (losses, *torch.autograd.grad(losses.sum(), leaves))]

    reference = results(cross_entropy(torch.nn.functional.linear(*exact), target, reduction="none"), exact)
    leaves = [features, head.weight, head.bias]
    dense = results(cross_entropy(head(features).float(), target, reduction="none"), leaves)
    for ours, theirs, right in zip(results(-head.log_prob(features, target), leaves), dense, reference, strict=True):
        assert (ours - right).norm() <= 3 * (theirs - right).norm()


def test_a_target_that_changes_before_backward_is_refused():
    head, features, target = problem()
    losses = head.loss(features, target.clamp_(min=0), "none")
    target += 0
    with pytest.raises(mh.InputError, match="changed in place"):
        losses.sum().backward()


def test_a_row_that_is_almost_surely_right_keeps_its_digits():
    head, _, target = problem(torch.float32, bias=False)
    features = (90 * head.weight.detach()[target.clamp_(min=0)]).requires_grad_()
    others = (features.double() @ head.weight.double().T).softmax(-1).scatter(1, target[:, None], 0).sum(1)
    assert others.median() < 1e-6
    found, expected = head.log_prob(features, target), (-others).log1p()
    near(found / expected, torch.ones(ROWS), 1e-3)
    ours, right = (torch.autograd.grad(one.sum(), features)[0] for one in (found, expected))
    assert ((ours - right).norm(dim=1) / right.norm(dim=1)).max() < 1e-3
