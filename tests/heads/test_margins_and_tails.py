"""The cosine, focal and asymmetric heads."""

import math

import pytest
import torch
from helpers import blobs, near, same_gradients, train
from torch.nn import functional

import manyheads as mh

BUDGETS = [None, 500]


@pytest.mark.parametrize("budget", BUDGETS)
@pytest.mark.parametrize(("scale", "degrees"), [(64, 28.6), (10, 80), (30, 0)])
def test_arcface_equals_pytorch_metric_learning(budget, scale, degrees):
    losses = pytest.importorskip("pytorch_metric_learning.losses")
    head = mh.CosineHead(3, 7, dtype=torch.float64, scale=scale, margin=math.radians(degrees), memory_budget=budget)
    peer = losses.ArcFaceLoss(7, 3, margin=degrees, scale=scale)
    peer.W.data = head.weight.detach().T.clone()
    features, target = torch.randn(200, 3, dtype=torch.float64, requires_grad=True), torch.arange(200) % 7
    near(head(features), peer.get_logits(features), 1e-9)
    loss, expected = head.loss(features, target), peer(features, target)
    same_gradients(loss, expected, features)
    near(torch.autograd.grad(loss, head.weight)[0], torch.autograd.grad(expected, peer.W)[0].T, 1e-9)


@pytest.mark.parametrize("budget", [None, 1])
def test_rows_along_and_against_their_class_have_finite_gradients(budget):
    head = mh.CosineHead(4, 3, memory_budget=budget)
    features = torch.cat([head.weight, -head.weight]).detach().requires_grad_()
    head.loss(features, torch.arange(6) % 3).backward()
    assert features.grad.isfinite().all()
    assert head.weight.grad.isfinite().all()


@pytest.mark.parametrize("budget", BUDGETS)
def test_focal_and_asymmetric_losses_follow_their_formulas(budget):
    features, target = torch.randn(30, 5, dtype=torch.float64, requires_grad=True), torch.randint(2, (30, 4))
    target[::3, 1], pos_weight = -100, torch.rand(4).double()
    options = {"dtype": torch.float64, "memory_budget": budget}
    focal = mh.FocalHead(5, 4, gamma=1.5, **options)
    asymmetric = mh.AsymmetricHead(5, 4, gamma_pos=1, gamma_neg=3, clip=0.3, **options)
    for head, (up, down, clip) in ((focal, (1.5, 1.5, 0)), (asymmetric, (1, 3, 0.3))):
        probs = head(features).sigmoid()
        shifted = (probs - clip).clamp(min=0)
        terms = torch.where(
            target == 1, pos_weight * (1 - probs) ** up * probs.log(), shifted**down * (1 - shifted).log()
        )
        expected = -(terms * (target >= 0)).sum(-1).mean()
        same_gradients(head.loss(features, target, pos_weight=pos_weight), expected, features, head.weight, head.bias)


@pytest.mark.parametrize("kind", [mh.FocalHead, mh.AsymmetricHead])
def test_with_no_focus_they_are_cross_entropy_and_huge_scores_are_safe(kind):
    settings = {"gamma": 0} if kind is mh.FocalHead else {"gamma_neg": 0, "clip": 0}
    head, features, target = kind(5, 4, **settings), torch.randn(30, 5), torch.rand(30, 4)
    near(head.loss(features, target), 4 * functional.binary_cross_entropy_with_logits(head(features), target), 1e-5)
    head = kind(5, 4, **{"gamma" if kind is mh.FocalHead else "gamma_neg": 0.5})
    head.loss(1e4 * features, target.round()).backward()
    assert head.weight.grad.isfinite().all()


@pytest.mark.filterwarnings("ignore::manyheads.DataWarning")
@pytest.mark.parametrize(("method", "key"), [("cosine", "margin"), ("focal", "gamma"), ("asymmetric", "clip")])
def test_each_is_chosen_from_the_config_trained_by_steps_and_saved(in_tmp, method, key):
    data = "toy2d" if method == "cosine" else "toy2d_tags"
    words = [f"data={data}", f"method={method}", f"method.{key}=0.1", "trainer.max_epochs=4", "fit.val_fraction=0.2"]
    backbone = "mlp" if method == "cosine" else "none"
    metrics = train(*words, f"backbone={backbone}")
    assert (metrics["method"], metrics["fit"]["kind"]) == (method, "sgd")
    assert metrics["test"]["macro_f1"] > 0.6
    assert getattr(mh.load("run").head, key) == 0.1
    rows = blobs(multilabel=method != "cosine", distance=3)
    made = mh.train(*rows, method=method, backbone=backbone, fit={"val_fraction": 0.2}, trainer={"max_epochs": 4})
    assert made.metrics["test"]["macro_f1"] > 0.7


def test_what_has_no_meaning_is_refused():
    for mistake, message in [
        (lambda: mh.CosineHead(4, 3, margin=28.6), "radians"),
        (lambda: mh.CosineHead.from_linear(torch.nn.Linear(4, 3))(torch.ones(4)), "bias"),
        (lambda: mh.CosineHead(4, 3).loss(torch.ones(4), torch.ones(3) / 3), "indices"),
        (lambda: mh.fit(mh.CosineHead(5, 4), *blobs()), "gradient steps"),
        (lambda: mh.fit(mh.FocalHead(5, 4), *blobs(multilabel=True)), "gradient steps"),
        (lambda: mh.FocalHead(4, 3, gamma=-1), "gamma is -1"),
    ]:
        with pytest.raises(mh.InputError, match=message):
            mistake()
