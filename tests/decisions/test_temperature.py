import pytest
import torch
from helpers import blobs, near, transparent
from sklearn.calibration import CalibratedClassifierCV
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression

import manyheads as mh
from manyheads.decisions.temperature import calibrate_scored
from manyheads.heads.scored import score_rows

MULTI_CLASS = ["softmax", "ovr", "ovo"]


def log_loss(head, features, target):
    probs = head.predict_proba(features).double()
    if head.multilabel:
        return -torch.where(target, probs, 1 - probs).log().sum(-1).mean()
    return -probs.gather(1, target[:, None]).log().mean()


def test_the_known_temperature():
    head, scores, target = transparent(mh.SoftmaxHead, 2), torch.tensor([[0.5, 0]] * 4), torch.tensor([0, 0, 0, 1])
    near(mh.calibrate(head, scores, target), 0.4551, 1e-4)
    near(log_loss(head, scores, target), 0.5623, 1e-4)


def test_it_matches_scikit_learn():
    (features, target), (held, truth) = blobs(40, 10, distance=0.5), blobs(500, 10, seed=1, distance=0.5)
    peer = LogisticRegression(C=100).fit(features.double(), target)
    head = mh.SoftmaxHead(10, 4, dtype=torch.float64)
    head.weight.data, head.bias.data = torch.tensor(peer.coef_), torch.tensor(peer.intercept_)
    calibrated = CalibratedClassifierCV(FrozenEstimator(peer), method="temperature").fit(
        held.double().numpy(), truth.numpy()
    )
    assert mh.calibrate(head, held, truth) > 1.2
    near(head.predict_proba(held), calibrated.predict_proba(held.double().numpy()), 1e-5)


@pytest.mark.parametrize("method", mh.METHODS)
@pytest.mark.parametrize("scale", [0.02, 1, 30])
def test_no_temperature_on_a_grid_is_better(method, scale, device):
    head = mh.METHODS[method](5, 4, dtype=torch.float64, device=device)
    mh.fit(head, *blobs(multilabel=head.multilabel), l2=0.01)
    head.weight.data *= scale
    head.bias.data *= scale
    features, target = (part.to(device) for part in blobs(300, multilabel=head.multilabel, seed=1))
    mh.calibrate(head, features, target)
    best = log_loss(head, features, target)
    for head.temperature in [1.0, *(scale * torch.logspace(-0.5, 1, 40)).tolist()]:
        assert best <= log_loss(head, features, target) + 1e-9


@pytest.mark.parametrize("method", mh.METHODS)
@pytest.mark.parametrize("right", [True, False])
def test_a_few_rows_all_right_or_all_wrong_bring_no_certainty(method, right):
    head, features = mh.METHODS[method](5, 3), torch.randn(2000, 5)
    scores, before = head(features), head.predict(features)
    few = scores.abs().amin(-1).topk(6).indices
    probs = head.predict_proba(features[few])
    target = (probs > 0.5) == right if head.multilabel else probs.argmax(-1) if right else probs.argmin(-1)
    loss = log_loss(head, features[few], target)
    assert 0.01 < mh.calibrate(head, features[few], target) < 1000
    assert log_loss(head, features[few], target) <= loss
    assert (head.predict(features) == before).all()
    assert (head.predict_proba(features) > 0.999).float().mean() < 0.02


@pytest.mark.filterwarnings("ignore::manyheads.DataWarning")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_row_of_an_unseen_class_does_not_steer_it(dtype):
    head = mh.SoftmaxHead(5, 5, dtype=dtype)
    mh.fit(head, *blobs(), l2=0.01)
    features, target = blobs(seed=1)
    without = mh.calibrate(head, features[1:], target[1:])
    target[0] = 4
    head.temperature = 1.0
    assert mh.calibrate(head, features, target) == pytest.approx(without, rel=1e-3)


@pytest.mark.parametrize("method", mh.METHODS)
@pytest.mark.parametrize("scale", [1e-10, 1e10])
def test_the_size_of_the_scores_does_not_matter(method, scale):
    head = mh.METHODS[method](5, 4, dtype=torch.float64)
    mh.fit(head, *blobs(multilabel=head.multilabel), l2=0.1)
    features, target = blobs(multilabel=head.multilabel, seed=1)
    mh.calibrate(head, features, target)
    expected = head.predict_proba(features)
    head.weight.data *= scale
    head.bias.data *= scale
    mh.calibrate(head, features, target)
    near(head.predict_proba(features), expected, 1e-4)


@pytest.mark.parametrize(("near_one", "worst"), [(False, 1.6), (True, 1.15)])
def test_little_evidence_moves_it_little(near_one, worst):
    """These scores are calibrated as they are, and 69 rows hold only three errors or so."""
    head, scores = transparent(mh.SoftmaxHead, 3), 9 * torch.randn(20_000, 3)
    target = scores.softmax(-1).multinomial(1)[:, 0]
    least, losses = log_loss(head, scores, target), []
    for rows in torch.arange(6900).view(100, 69):
        calibrate_scored(head, score_rows(head.scoring(scores[rows], target[rows])), near_one)
        losses.append(log_loss(head, scores, target))
    assert max(losses) < worst * least


def test_much_evidence_outweighs_the_prior():
    head, scores = transparent(mh.SoftmaxHead, 3), 3 * torch.randn(2000, 3)
    held_out = score_rows(head.scoring(scores / 4, scores.softmax(-1).multinomial(1)[:, 0]))
    assert calibrate_scored(head, held_out, needs_evidence=True) == pytest.approx(1 / 4, rel=0.1)
