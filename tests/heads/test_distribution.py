"""`log_prob`, `entropy` and `kl_div`, against torch.distributions."""

import pytest
import torch
from helpers import Watch, near, same_gradients
from torch.distributions import Bernoulli, Categorical, Independent, kl_divergence

import manyheads as mh

BUDGETS = [None, 3000, 1]


def make(method, width=5, variant="plain", **options):
    head = mh.METHODS[method](width, 6, dtype=torch.float64, softcap=2.0 if variant == "capped" else None, **options)
    if variant == "hooked":
        head.register_forward_hook(lambda module, inputs, scores: scores.sin())
    if variant == "calibrated":
        head.temperature = 1.5
        mh.set_priors(head, torch.linspace(0.1, 0.6, 6), trained_on=torch.full((6,), 0.3))
    return head


def distribution(head, features, temperature):
    log_probs = head.log_probabilities(head(features))
    if head.multilabel:
        return Independent(Bernoulli(logits=log_probs.exp().logit() / temperature), 1)
    return Categorical(logits=log_probs / temperature)


@pytest.mark.parametrize("budget", BUDGETS)
@pytest.mark.parametrize("variant", ["plain", "capped", "hooked", "calibrated"])
@pytest.mark.parametrize("method", mh.METHODS)
def test_all_three_with_their_gradients(method, variant, budget):
    head, teacher = make(method, 5, variant, memory_budget=budget), make(method, 8, variant)
    features, others = (torch.randn(3, 4, width, dtype=torch.float64, requires_grad=True) for width in (5, 8))
    leaves, weight = (features, *head.parameters()), torch.rand(3, 4).double() * (torch.rand(3, 4) < 0.7)
    for temperature in (1.0, 0.7):
        ours, theirs = distribution(head, features, temperature), distribution(teacher, others, temperature)
        target, tempered = ours.sample(), {"temperature": temperature}
        same_gradients(head.log_prob(features, target, **tempered), ours.log_prob(target), *leaves)
        same_gradients(head.entropy(features, **tempered), ours.entropy(), *leaves)
        both = torch.stack(head.log_prob(features, target, return_entropy=True, **tempered))
        same_gradients(both, torch.stack([ours.log_prob(target), ours.entropy()]), *leaves)
        rows = kl_divergence(theirs, ours)
        same_gradients(head.kl_div(features, teacher, others, "none", **tempered), rows, *leaves)
        mean = head.kl_div(features, teacher, others, sample_weight=weight, **tempered)
        same_gradients(mean, (rows * weight).sum() / weight.sum(), *leaves)
    head.kl_div(features, teacher, others).backward()
    assert (teacher.weight.grad, others.grad) == (None, None)


@pytest.mark.parametrize("budget", BUDGETS)
def test_ignored_rows_get_zero_and_ruled_out_classes_no_nan(budget):
    head, teacher = make("softmax", memory_budget=budget), make("softmax")
    head.bias.data[4:] = teacher.bias.data[3:] = -torch.inf
    features, target = torch.randn(9, 5, dtype=torch.float64, requires_grad=True), torch.tensor([0, 3, -100] * 3)
    ours, theirs = Categorical(logits=head(features)[:, :4]), teacher(features)[:, :3].detach().log_softmax(-1)
    log_probs, entropy = head.log_prob(features, target, return_entropy=True)
    same_gradients(log_probs, ours.log_prob(target.clamp(min=0)) * (target >= 0), features, head.weight)
    same_gradients(entropy, ours.entropy() * (target >= 0), features, head.weight)
    expected = (theirs.exp() * (theirs - ours.logits[:, :3])).sum(-1).mean()
    same_gradients(head.kl_div(features, teacher, features), expected, features, head.weight)
    assert head.log_prob(features[:0], target[:0]).shape == head.entropy(features[:0]).shape == (0,)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_under_autocast_the_error_is_that_of_the_dense_form(dtype):
    head, teacher, features = mh.SoftmaxHead(32, 500), mh.SoftmaxHead(32, 500), 4 * torch.randn(100, 32)

    def results():
        values = [head.log_prob(features, torch.arange(100)), head.entropy(features)]
        values.append(head.kl_div(features, teacher, features, "none"))
        return [*values, *(torch.autograd.grad(one.sum(), head.weight)[0] for one in values)]

    exact = results()
    with torch.autocast("cpu", dtype):
        dense = results()
        head.memory_budget = 50_000
        bounded = results()
    for true, plain, ours in zip(exact, dense, bounded, strict=True):
        assert (ours - true).norm() < 1.5 * (plain - true).norm()


def test_one_walk_serves_both_and_no_table_is_whole():
    head, teacher = mh.SoftmaxHead(8, 1000, memory_budget=2**18), mh.SoftmaxHead(8, 1000)
    features, product = torch.randn(300, 8, requires_grad=True), 300 * 8 * 1000
    for work in (
        lambda: sum(head.log_prob(features, torch.arange(300), return_entropy=True)).sum(),
        lambda: head.kl_div(features, teacher, features),
    ):
        with Watch() as watch:
            work().backward()
        assert watch.multiplications == pytest.approx(4 * product, rel=0.01)
        assert 4 * watch.largest <= 2**18


def test_second_derivatives_and_compile():
    head, features = make("softmax", memory_budget=100), torch.randn(4, 5, dtype=torch.float64, requires_grad=True)
    teacher, others = make("softmax"), features.detach().clone()

    def values(rows):
        return head.entropy(rows) + head.log_prob(rows, torch.arange(4)) + head.kl_div(rows, teacher, others)

    assert torch.autograd.gradgradcheck(values, features)
    for head.memory_budget in (100, None):
        torch.compiler.reset()
        compiled = torch.compile(values, fullgraph=head.memory_budget is None, backend="aot_eager")
        same_gradients(compiled(features), values(features), features)


def test_log_prob_is_that_of_the_sampler():
    head, features = make("softmax"), torch.randn(20, 5)
    tokens, log_probs = mh.sample(head(features), 0.6, return_log_prob=True)
    near(head.log_prob(features, tokens, temperature=0.6), log_probs, 1e-12)


def test_bad_arguments_are_named():
    head, features = make("softmax"), torch.randn(4, 5)
    for teacher, rows, message in [
        (torch.nn.Linear(5, 6), features, "from_linear"),
        (mh.SoftmaxHead(5, 7), features, "7 classes"),
        (make("multilabel"), features, "6 labels"),
        (head, features[1:], "one row for each"),
    ]:
        with pytest.raises(mh.InputError, match=message):
            head.kl_div(features, teacher, rows)
    with pytest.raises(mh.InputError, match="temperature is 0"):
        head.entropy(features, temperature=0)


@pytest.mark.parametrize("variant", ["plain", "hooked"])
def test_a_target_or_teacher_that_changes_before_backward_is_refused(variant):
    head, teacher = make("softmax", 5, variant, memory_budget=100), make("softmax")
    features, target = torch.randn(9, 5), torch.ones(9, dtype=torch.long)
    for values, changed in (
        (head.log_prob(features, target), target),
        (head.kl_div(features, teacher, features, "none"), teacher.weight),
    ):
        changed.detach().zero_()
        with pytest.raises(mh.InputError, match="changed in place"):
            values.sum().backward()


def test_a_soft_capped_teacher_makes_one_table_of_scores():
    teacher, features = make("softmax", variant="capped"), torch.randn(3, 5).double()
    with torch.no_grad(), torch.profiler.profile(profile_memory=True) as profile:
        scores = teacher(features)
    assert sum(event.self_cpu_memory_usage >= scores.nbytes for event in profile.events()) == 1
    near(scores, teacher(features), 0)
