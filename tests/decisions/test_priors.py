import pytest
import torch
from helpers import churn, near

import manyheads as mh

MEANS = torch.tensor([[-1.5, 0], [1.5, 0], [0, 2]])
OLD, NEW = torch.tensor([0.5, 0.3, 0.2]), torch.tensor([0.05, 0.25, 0.7])


def draw(priors, rows=30_000):
    target = priors.multinomial(rows, replacement=True)
    return MEANS[target] + torch.randn(rows, 2), target


def posterior(features, priors):
    return (priors.log() - torch.cdist(features, MEANS).square() / 2).softmax(-1)


@pytest.mark.parametrize(("method", "error"), [("softmax", 0.005), ("ovo", 0.005), ("ovr", 0.05)])
def test_new_priors_give_the_true_posterior_and_can_be_estimated(method, error):
    head = mh.METHODS[method](2, 3)
    mh.fit(head, *draw(OLD), l2=1e-7)
    near(head.priors, OLD, 0.01)
    features, _ = draw(NEW)
    before, truth = head.predict_proba(features), posterior(features, NEW)
    near(mh.estimate_priors(head, features), NEW, 3 * error)
    mh.set_priors(head, 200 * NEW)
    assert (head.predict_proba(features) - truth).abs().mean() < error < (before - truth).abs().mean() / 2
    assert (head.predict(features) == truth.argmax(-1)).float().mean() > 1 - 2 * error
    near(mh.estimate_priors(head, features), NEW, 3 * error)
    mh.set_priors(head, head.priors)
    near(head.predict_proba(features), before, 1e-5)


def test_labels_move_in_their_log_odds():
    def rows(shares):
        target = torch.rand(30_000, 2) < shares
        return 2.0 * target - 1 + torch.randn(30_000, 2), target

    head, new = mh.MultiLabelHead(2, 2), torch.tensor([0.1, 0.8])
    mh.fit(head, *rows(torch.tensor([0.5, 0.3])), l2=1e-7)
    features, _ = rows(new)
    near(mh.estimate_priors(head, features), new, 0.015)
    mh.set_priors(head, new)
    assert (head.predict_proba(features) - (2 * features + new.logit()).sigmoid()).abs().mean() < 0.005


def test_a_head_trained_elsewhere_must_be_told_its_priors():
    head, features = mh.SoftmaxHead(2, 3), torch.randn(5, 2)
    with pytest.raises(mh.InputError, match="trained_on"):
        mh.set_priors(head, NEW)
    with pytest.raises(mh.InputError, match="holds -1"):
        mh.set_priors(head, [-1, 1, 1], trained_on=OLD)
    mh.set_priors(head, NEW, trained_on=OLD)
    near(head.predict_proba(features), (head(features) + (NEW / OLD).log()).softmax(-1), 1e-6)


@pytest.mark.parametrize("pos_weight", [None, [6.0]])
def test_unknown_labels_and_pos_weight_do_not_bend_the_recorded_priors(pos_weight):
    target = (torch.rand(40_000, 1) < 0.15).long()
    features, head = 2.0 * target + torch.randn(40_000, 1), mh.MultiLabelHead(1, 1, memory_budget=2**17)
    mh.fit(head, features, target.masked_fill(torch.rand(40_000, 1) < 0.75, -100), l2=1e-7, pos_weight=pos_weight)
    near(mh.estimate_priors(head, features), [0.15], 0.015)
    mh.set_priors(head, [0.15])
    near(head.predict_proba(features).mean(), 0.15, 0.01)


def test_calibrating_again_starts_from_the_training_priors():
    head, held_out = mh.SoftmaxHead(2, 3), draw(OLD, 500)
    mh.fit(head, *draw(OLD, 500))
    first = mh.calibrate(head, *held_out)
    mh.set_priors(head, NEW)
    assert mh.calibrate(head, *held_out) == pytest.approx(first, rel=1e-4)


@pytest.mark.parametrize("backbone", [None, "mlp"])
def test_a_model_takes_raw_rows(backbone):
    model = mh.train(churn(), "left", backbone=backbone, trainer={"max_epochs": 2}).model.train()
    rows = churn(seed=1).query("fee > 52")
    estimate = mh.estimate_priors(model, rows)
    mh.set_priors(model, estimate)
    near(estimate, model.predict_proba(rows).mean(0), 1e-4)  # the fixed point of expectation-maximisation
    assert estimate[0] > model.head.priors[0] + 0.1
