"""The loss of a head is the loss of `head(features)`: with hooks, adapters and losses of one's own, at any size."""

import copy

import pytest
import torch
from helpers import Watch, blobs, near
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, prune

import manyheads as mh
from manyheads.losses.rules import CrossEntropy
from manyheads.losses.tasks import Task

DENSE, SMALL = 2**40, 2000


def soft_cap(module, inputs, scores):
    return 5 * (scores / 5).tanh()


def cosine(head):
    class Cosine(type(head)):
        def forward(self, features):
            return 16 * functional.normalize(features, dim=-1) @ functional.normalize(self.weight, dim=-1).T + self.bias

    head.__class__ = Cosine


def replaced_forward(head):
    forward = head.forward
    head.forward = lambda features: forward(features).sin()


def adapter(head):
    head.low_rank = nn.Sequential(nn.Linear(5, 2), nn.Linear(2, head.out_features)).to(head.weight.dtype)
    head.register_forward_hook(lambda module, inputs, scores: scores + module.low_rank(inputs[0]))


CHANGES = {
    "hook": lambda head: head.register_forward_hook(soft_cap),
    "pre-hook": lambda head: head.register_forward_pre_hook(lambda module, inputs: inputs[0].square()),
    "backward hook": lambda head: head.register_full_backward_hook(lambda module, inputs, outputs: (-inputs[0],)),
    "own forward": cosine,
    "replaced forward": replaced_forward,
    "weight_norm": parametrizations.weight_norm,
    "pruning": lambda head: prune.l1_unstructured(head, "weight", 0.5),
    "adapter": adapter,
}


def loss_of_the_scores(method, head, features, target, reduction="mean"):
    """The loss of `head(features)`, by a second head whose scores are its features."""
    reader = mh.METHODS[method](head.out_features, head.num_classes, dtype=torch.float64, memory_budget=DENSE)
    reader.weight.data, reader.bias.data = torch.eye(head.out_features).double(), torch.zeros_like(reader.bias)
    return reader.requires_grad_(False).loss(head(features), target, reduction)


def assert_same_gradients(loss, expected, leaves, tolerance=1e-10):
    near(loss, expected, tolerance)
    factors = torch.rand_like(loss)
    for one, other in zip(*(torch.autograd.grad(one, leaves, factors) for one in (loss, expected)), strict=True):
        assert other.any()
        near(one, other, tolerance)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("budget", [DENSE, SMALL])
@pytest.mark.parametrize("method", mh.METHODS)
@pytest.mark.parametrize("change", CHANGES)
def test_whatever_changes_the_scores_changes_the_loss(change, method, budget, reduction):
    head = mh.METHODS[method](5, 4, dtype=torch.float64, memory_budget=budget)
    CHANGES[change](head)
    features, target = blobs(60, multilabel=head.multilabel)
    features, target = features.double().unflatten(0, (6, 10)).requires_grad_(), target.unflatten(0, (6, 10))
    expected = loss_of_the_scores(method, head, features, target, reduction)
    assert_same_gradients(head.loss(features, target, reduction), expected, [features, *head.parameters()])
    with torch.no_grad():
        near(head.loss(features, target, reduction), expected, 1e-10)
        near(head.predict_proba(features), head.log_probabilities(head(features)).exp(), 1e-10)


@pytest.mark.parametrize("rows", [223, 224])
def test_a_hook_counts_on_both_sides_of_the_default_budget(rows):
    head, features, target = mh.SoftmaxHead(8, 50_000), torch.randn(rows, 8), torch.randint(50_000, (rows,))
    head.weight.data *= 20
    head.register_forward_hook(soft_cap)
    near(head.loss(features, target), functional.cross_entropy(head(features), target), 1e-4)


@pytest.mark.parametrize("change", ["hook", "pruning", "weight_norm"])
def test_a_head_made_from_an_adapted_layer_uses_it(change):
    layer, (features, target) = nn.Linear(5, 4, dtype=torch.float64), blobs()
    CHANGES[change](layer)
    head, features = mh.SoftmaxHead.from_linear(layer, memory_budget=SMALL), features.double()
    assert head.state_dict().keys() == layer.state_dict().keys()
    expected = functional.cross_entropy(layer(features), target)
    assert_same_gradients(head.loss(features, target), expected, list(layer.parameters()))
    torch.compiler.reset()
    near(torch.compile(head.predict_proba, backend="aot_eager")(features), layer(features).softmax(-1), 1e-10)


def test_a_hook_for_all_modules_counts():
    head, (features, target) = mh.SoftmaxHead(5, 4, memory_budget=SMALL), blobs()
    with nn.modules.module.register_module_forward_hook(soft_cap):
        near(head.loss(features, target), functional.cross_entropy(head(features), target), 1e-6)


def test_a_hooked_head_keeps_no_table_past_the_budget():
    budget = 2**18
    head, features = mh.SoftmaxHead(8, 2000, memory_budget=budget), torch.randn(600, 8, requires_grad=True)
    head.register_forward_hook(soft_cap)
    kept = []
    with Watch() as watch:
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda one: one):
            loss = head.loss(features, torch.randint(2000, (600,)))
        loss.backward()
    assert 4 * watch.largest <= budget
    assert sum(tensor.nbytes for tensor in kept) <= budget


def test_a_tensor_from_outside_the_head_gets_its_gradient():
    head, scale, (features, target) = mh.SoftmaxHead(5, 4, memory_budget=SMALL), torch.tensor(2.0), blobs()
    head.register_forward_hook(lambda module, inputs, scores: scores * scale.requires_grad_())
    assert_same_gradients(head.loss(features, target), functional.cross_entropy(head(features), target), [scale], 1e-5)


def test_dropout_draws_the_same_masks_in_backward():
    head, (features, target) = mh.SoftmaxHead(5, 4, memory_budget=SMALL), blobs()
    head.register_forward_pre_hook(lambda module, inputs: functional.dropout(inputs[0], 0.5))
    features.requires_grad_()
    losses = head.loss(features, target, "none")
    (gradient,) = torch.autograd.grad(losses.sum(), features)
    dropped = 2 * features.masked_fill(gradient == 0, 0)
    near(losses, functional.cross_entropy(head.forward(dropped), target, reduction="none"), 1e-5)


def test_a_hook_that_is_removed_before_backward_is_noticed():
    head, (features, target) = mh.SoftmaxHead(5, 4, memory_budget=SMALL), blobs()
    with head.register_forward_hook(lambda module, inputs, scores: scores * 3):
        loss = head.loss(features, target)
    with pytest.raises(mh.InputError, match="other scores in backward"):
        loss.backward()


@pytest.mark.parametrize(
    ("hook", "words"),
    [
        (lambda scores: scores - scores.flatten(0, -2).mean(0), "mixes the rows"),
        (lambda scores: scores / scores.detach().abs().max(), "mixes the rows"),
        (lambda scores: scores.index_fill(1, torch.tensor(0), -9), "leading dimensions"),
    ],
)
def test_a_head_whose_scores_blocks_would_change_is_refused(hook, words):
    head, features, target = mh.SoftmaxHead(5, 4), torch.randn(20, 10, 5), torch.randint(4, (20, 10))
    head.register_forward_hook(lambda module, inputs, scores: hook(scores))
    near(head.loss(features, target), functional.cross_entropy(head(features).mT, target), 1e-6)
    head.memory_budget = SMALL
    for use in (lambda: head.loss(features, target), lambda: head.predict(features)):
        with pytest.raises(mh.InputError, match=words):
            use()


@pytest.mark.parametrize("norm", [nn.utils.spectral_norm, parametrizations.spectral_norm])
def test_a_head_with_state_moves_on_as_in_one_forward_pass(norm):
    head, (features, target) = norm(mh.SoftmaxHead(5, 4, dtype=torch.float64)), blobs()
    head.register_forward_hook(soft_cap)
    twin = copy.deepcopy(head)
    twin.memory_budget = SMALL
    for one in (head, twin):
        for _ in range(3):
            one.loss(features, target).backward()
            torch.optim.SGD(one.parameters(), 0.5).step()
    torch.testing.assert_close(twin.state_dict(), head.state_dict())


def test_a_pruned_weight_can_be_penalised_after_the_loss():
    head = prune.l1_unstructured(mh.SoftmaxHead(5, 4, memory_budget=SMALL), "weight", 0.5)
    head.loss(*blobs())
    near(torch.autograd.grad(head.weight.sum(), head.weight_orig)[0], head.weight_mask, 0)


def test_the_blocks_leave_one_node_in_the_graph():
    """Small objects that outlive each block keep the allocator from using its memory again."""
    head = mh.SoftmaxHead(5, 4, memory_budget=SMALL)
    head.register_forward_hook(soft_cap)
    loss = head.loss(*blobs(), "sum")  # which keeps its graph alive
    ((node, _),) = loss.grad_fn.next_functions
    assert {type(parent).__name__ for parent, _ in node.next_functions} == {"NoneType", "AccumulateGrad"}


@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision_gradients_of_a_hooked_head_add_up_in_float32(autocast):
    head = mh.SoftmaxHead(8, 6, dtype=torch.float32 if autocast else torch.bfloat16, memory_budget=100)
    head.register_forward_hook(soft_cap)
    features, target = torch.randn(1, 8).bfloat16().expand(1024, -1), torch.ones(1024).long()
    exact = copy.deepcopy(head).double()
    functional.cross_entropy(exact(features), target).backward()
    with torch.autocast("cpu", enabled=autocast):
        loss = head.loss(features, target)
    loss.backward()
    assert (head.weight.grad - exact.weight.grad).norm() < 0.02 * exact.weight.grad.norm()


@pytest.mark.parametrize("change", CHANGES)
def test_the_exact_fit_refuses_what_it_cannot_set(change):
    head = mh.SoftmaxHead(5, 4)
    CHANGES[change](head)
    causes = {"weight_norm": "parametrized", "pruning": "pruning", "own forward": "Cosine has a forward of its own"}
    with pytest.raises(mh.InputError, match=causes.get(change, "hook|forward has been replaced")):
        mh.fit(head, *blobs())


def test_the_exact_fit_refuses_a_head_with_no_weights():
    with pytest.raises(mh.InputError, match="meta device"):
        mh.fit(mh.SoftmaxHead(5, 4, device="meta"), *blobs())


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("change", [None, "hook"])
@pytest.mark.parametrize("method", mh.METHODS)
def test_second_derivatives_are_the_dense_ones(method, change, reduction):
    head = mh.METHODS[method](5, 4, dtype=torch.float64)
    if change:
        CHANGES[change](head)
    inputs, target = blobs(40, multilabel=head.multilabel)
    inputs = inputs.double().requires_grad_()

    def gradient_penalty(budget):
        head.memory_budget = budget
        features = inputs + head.weight[0]  # so that the weight is tied to the features
        slopes = torch.autograd.grad(
            head.loss(features, target, reduction).square().sum(), [inputs, head.weight], create_graph=True
        )
        return sum(slope.square().sum() for slope in slopes)

    assert_same_gradients(gradient_penalty(200), gradient_penalty(DENSE), [inputs, *head.parameters()], 1e-7)


@pytest.mark.parametrize(
    ("method", "learnt"),
    [
        ("multilabel", "pos_weight"),
        ("multilabel", "target"),
        ("ovr", "pos_weight"),
        ("softmax", "class_weight"),
        ("softmax", "target"),
        ("ovo", "sample_weight"),
    ],
)
def test_targets_and_weights_get_their_gradients(method, learnt):
    head = mh.METHODS[method](5, 4, dtype=torch.float64)
    features, target = blobs(40, multilabel=head.multilabel)
    leaf = torch.rand({"target": (40, 4), "sample_weight": 40}.get(learnt, 4)).double().requires_grad_()

    def loss(budget):
        head.memory_budget = budget
        return head.loss(features, **{"target": target} | {learnt: leaf})

    assert_same_gradients(loss(200), loss(DENSE), [leaf, head.weight])


class Focal:
    def pointwise(self, scores, target):
        log_p = scores.log_softmax(-1).gather(-1, target[:, None])
        return -((1 - log_p.exp()) ** 2) * log_p


class FocalBySubclassing(CrossEntropy):
    """It inherits derivatives that are not its own."""

    pointwise = Focal.pointwise


def head_with(loss, **options):
    class Own(mh.SoftmaxHead):
        def read_target(self, target, reader):
            return Task(loss, *reader.classes(target), self.num_classes)

    return Own(5, 4, dtype=torch.float64, **options)


@pytest.mark.parametrize("budget", [DENSE, SMALL])
@pytest.mark.parametrize("loss", [Focal(), FocalBySubclassing()], ids=["alone", "subclass"])
def test_a_loss_needs_only_its_value(loss, budget):
    head, (features, target) = head_with(loss, memory_budget=budget), blobs()
    chances = head(features).softmax(-1)[torch.arange(200), target]
    assert_same_gradients(head.loss(features, target), (-((1 - chances) ** 2) * chances.log()).mean(), [head.weight])
    with pytest.raises(mh.InputError, match="no SolvableLoss"):
        mh.fit(head, features, target)
    with pytest.raises(mh.InputError, match="label_smoothing has no meaning"):
        head.loss(features, target, label_smoothing=0.1)


def test_a_loss_that_reduces_over_the_rows_is_refused():
    class Reduced:
        def pointwise(self, scores, target):
            return functional.cross_entropy(scores, target, reduction="none")

    with pytest.raises(mh.InputError, match=r"gave shape \(200,\)"):
        head_with(Reduced()).loss(*blobs())
