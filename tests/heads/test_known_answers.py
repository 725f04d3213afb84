import itertools
import math

import numpy as np
import pytest
import torch
from helpers import near, transparent
from scipy.optimize import minimize
from scipy.stats import multivariate_normal

import manyheads as mh


@pytest.mark.parametrize("offset", [0, 1000])
def test_softmax_ignores_an_offset(offset):
    near(transparent(mh.SoftmaxHead, 3).predict_proba(torch.tensor([1.0, 2, 3]) + offset), [0.090, 0.245, 0.665])


def test_softmax_values():
    near(transparent(mh.SoftmaxHead, 2).predict_proba(torch.tensor([2, 0.5]))[0], 0.818)
    near(transparent(mh.SoftmaxHead, 4).predict_proba(torch.tensor([-1.449, -1.559, -1.036, 4.044]))[3], 0.986)


def test_one_gradient_step_on_the_scores():
    head, scores = transparent(mh.SoftmaxHead, 3), torch.tensor([1.0, 2, 3], requires_grad=True)
    loss = head.loss(scores, torch.tensor(0))
    loss.backward()
    near(loss, 2.41, 5e-3)
    near(scores.grad, [-0.910, 0.245, 0.665])
    near(head.loss(scores - scores.grad, torch.tensor(0)), 1.22, 5e-3)


def test_softmax_borders_are_hyperplanes_and_regions_convex():
    head, points = mh.SoftmaxHead(3, 5, dtype=torch.float64), 3 * torch.randn(2, 2000, 3, dtype=torch.float64)
    normal, offset = (head.weight[1] - head.weight[3]).detach(), (head.bias[1] - head.bias[3]).detach()
    on_border = points[0] - ((points[0] @ normal + offset) / normal.square().sum())[:, None] * normal
    near(head.predict_proba(on_border)[:, 1], head.predict_proba(on_border)[:, 3], 1e-12)
    ends, between = head.predict(points), head.predict(points[0].lerp(points[1], 0.3))
    same = ends[0] == ends[1]
    assert same.sum() > 100
    assert (between[same] == ends[0, same]).all()


def test_softmax_is_bayes_posterior_for_gaussians():
    means, variance, priors = torch.randn(3, 2).double(), 0.49, torch.tensor([0.2, 0.3, 0.5]).double()
    head, points = mh.SoftmaxHead(2, 3, dtype=torch.float64), torch.randn(20, 2).double()
    head.weight.data, head.bias.data = means / variance, priors.log() - means.square().sum(1) / (2 * variance)
    joint = np.stack([multivariate_normal(mean, variance).pdf(points) for mean in means], 1) * priors.numpy()
    near(head.predict_proba(points), joint / joint.sum(1, keepdims=True), 1e-12)


@pytest.mark.parametrize(
    ("scores", "total", "yeses", "predicted"),
    [((-8.00, -13.47, -8.49, -1.08), 0.25, 0, 3), ((7.28, -57.38, 14.55, -1.29), 2.22, 2, 2)],
)
def test_one_vs_rest_sigmoids_need_not_sum_to_one(scores, total, yeses, predicted):
    head, scores = transparent(mh.OneVsRestHead, 4), torch.tensor(scores)
    near(head.sigmoids(scores).sum(), total, 5e-3)
    assert ((head.sigmoids(scores) > 0.5).sum(), head.predict(scores)) == (yeses, predicted)


def test_one_vs_rest_at_extreme_scores():
    head = transparent(mh.OneVsRestHead, 3)
    near(head.predict_proba(torch.tensor([-200.0, -201, -202])), [0.665, 0.245, 0.090])
    assert head.predict(torch.tensor([[-200.0, -201, -202], [200, 300, 250]])).tolist() == [0, 1]


def test_pairs():
    assert [len(mh.OneVsOneHead(1, classes).weight) for classes in (4, 10, 1000)] == [6, 45, 499_500]
    for classes in (2, 3, 7):
        assert list(map(tuple, mh.OneVsOneHead(1, classes).pairs.T.tolist())) == list(
            itertools.combinations(range(classes), 2)
        )
    with pytest.raises(mh.InputError, match="1,249,975,000 pairs"):
        mh.OneVsOneHead(1000, 50_000)


def test_a_cycle_of_votes():
    head, scores = transparent(mh.OneVsOneHead, 3), torch.tensor([0.1, -2, 0.5])
    assert (head.votes(scores).tolist(), head.predict(scores)) == ([1, 1, 1], 0)
    near(head.predict_proba(scores), [0.185, 0.423, 0.392])
    assert transparent(mh.OneVsOneHead, 3, decision="coupling").predict(scores) == 1


def test_a_score_of_zero_votes_for_the_higher_index():
    head = transparent(mh.OneVsOneHead, 4)
    assert (head.votes(torch.zeros(6)).tolist(), head.predict(torch.zeros(6))) == ([0, 1, 2, 3], 3)


def test_coupling_recovers_consistent_probabilities():
    head = transparent(mh.OneVsOneHead, 3)
    near(head.predict_proba(torch.tensor([5 / 8, 5 / 7, 3 / 5]).logit()), [0.5, 0.3, 0.2], 1e-6)
    near(head.log_probabilities(torch.tensor([10.0, 20, 10]))[1:], [-10, -20], 1e-3)


def test_coupling_minimises_its_own_criterion():
    head, scores = transparent(mh.OneVsOneHead, 5), 2 * torch.randn(10)

    def criterion(p):
        parts = zip(itertools.combinations(range(5), 2), scores.sigmoid().tolist(), strict=True)
        return sum(((1 - r) * p[a] - r * p[b]) ** 2 for (a, b), r in parts)

    best = minimize(criterion, np.full(5, 0.2), constraints={"type": "eq", "fun": lambda p: p.sum() - 1}, tol=1e-14)
    near(head.predict_proba(scores), best.x, 1e-5)


@pytest.mark.parametrize("kind", [mh.SoftmaxHead, mh.OneVsRestHead])
def test_ties_go_to_the_lowest_index(kind):
    head, scores = transparent(kind, 40), torch.zeros(40).index_fill(0, torch.tensor([30, 7, 21]), 1)
    assert head.predict(scores) == 7
    assert head.predict_top_k(scores, 5).indices.tolist() == [7, 21, 30, 0, 1]


def test_a_row_may_have_no_label_or_all():
    head, scores = transparent(mh.MultiLabelHead, 3), torch.tensor([[-2.0] * 3, [2.0] * 3])
    target = torch.tensor([[0] * 3, [1] * 3])
    assert (head.predict(scores) == target).all()
    near(head.loss(scores, target), 3 * math.log1p(math.exp(-2)), 1e-6)
    near(head.predict_proba(scores).sum(-1), [0.358, 2.642])


def test_a_temperature_moves_no_vote_and_no_largest_score():
    for kind in (mh.SoftmaxHead, mh.OneVsRestHead, mh.OneVsOneHead):
        head, features = kind(4, 6), torch.randn(500, 4)
        before = head.predict(features), head.predict_proba(features)
        head.temperature = 7.0
        assert (head.predict(features) == before[0]).all()
        assert head.predict_proba(features).amax(-1).mean() < before[1].amax(-1).mean()
