import pytest
import torch
from helpers import Watch, near, transparent
from scipy import stats
from sklearn import metrics as peer

import manyheads as mh
from manyheads.metrics import sums
from manyheads.metrics.measure import ClassMetrics, LabelMetrics, with_intervals


def measure(head, scores, truth, batch=1000, weight=None):
    metrics = (LabelMetrics if head.multilabel else ClassMetrics)(head.num_classes)
    parts = (scores, truth) if weight is None else (scores, truth, weight)
    for part in zip(*(whole.split(batch) for whole in parts), strict=True):
        metrics.update(head.predictor(), *part)
    return with_intervals(metrics).figures


@pytest.mark.parametrize("batch", [1, 2])
def test_scores_are_never_taken_for_probabilities(batch):
    assert (
        measure(mh.MultiLabelHead(1, 1), torch.tensor([[0.3], [-2]]), torch.tensor([[1], [0]]), batch)["accuracy"] == 1
    )


def test_absent_classes_do_not_dilute_the_means():
    figures = measure(mh.SoftmaxHead(1, 8), torch.eye(8)[[2, 1, 0, 1]], torch.tensor([2, 1, 0, 0]))
    near([figures[name] for name in ("accuracy", "balanced_accuracy", "macro_f1")], [0.75, 0.8333, 0.7778], 1e-4)
    assert figures["confusion_matrix"][0][:2] == [1, 1]


def test_a_confidence_of_one_falls_in_the_last_bin():
    scores = torch.tensor([[0.95, 0.05], [1, 1e-30]]).log()
    near(measure(mh.SoftmaxHead(1, 2), scores, torch.tensor([0, 1]))["calibration_error"], 0.475, 1e-6)


def test_small_integer_labels_do_not_overflow():
    assert (
        measure(mh.SoftmaxHead(1, 17), torch.eye(17)[[16]], torch.tensor([16], dtype=torch.uint8))["confusion_matrix"][
            16
        ][16]
        == 1
    )


def test_fifty_thousand_classes_need_no_square_table():
    head, scores = mh.SoftmaxHead(1, 50_000), torch.zeros(3, 50_000).index_fill(1, torch.tensor(49_999), 1)
    with Watch() as watch:
        figures = measure(head, scores, torch.tensor([49_998, 49_998, 49_999]))
    assert watch.largest <= scores.numel()
    assert "confusion_matrix" not in figures
    assert figures["most_confused"] == [{"true": 49_998, "predicted": 49_999, "count": 2}]


def test_classes_against_scikit_learn():
    truth, head = torch.randint(5, (300,)), transparent(mh.SoftmaxHead, 5)
    scores = torch.randn(300, 5).double() + 2 * torch.eye(5)[truth]
    figures, probs, predicted = measure(head, scores, truth, 64), scores.softmax(-1), scores.argmax(-1)
    assert figures["confusion_matrix"] == peer.confusion_matrix(truth, predicted).tolist()
    near(
        list(figures["per_class"].values()),
        [part.tolist() for part in peer.precision_recall_fscore_support(truth, predicted)],
        1e-9,
    )
    assert figures["balanced_accuracy"] == pytest.approx(peer.balanced_accuracy_score(truth, predicted))
    assert figures["log_loss"] == pytest.approx(peer.log_loss(truth, probs))
    assert figures["brier"] == pytest.approx((probs - torch.eye(5)[truth]).square().sum(1).mean().item())


def test_labels_against_scikit_learn():
    truth, head = (torch.rand(300, 4) < 0.3).long(), transparent(mh.MultiLabelHead, 4)
    scores = torch.randn(300, 4) + 2 * truth - 1
    figures, predicted = measure(head, scores, truth, 64), (scores > 0).long()
    assert figures["confusion_matrix"] == peer.multilabel_confusion_matrix(truth, predicted).tolist()
    assert figures["accuracy"] == pytest.approx(peer.accuracy_score(truth, predicted))
    assert figures["mean_average_precision"] == pytest.approx(peer.average_precision_score(truth, scores), rel=1e-5)
    assert figures["log_loss"] == pytest.approx(
        4 * peer.log_loss(truth.flatten(), scores.sigmoid().flatten()), rel=1e-5
    )
    for average in ("micro", "macro"):
        assert figures[f"{average}_f1"] == pytest.approx(peer.f1_score(truth, predicted, average=average))


@pytest.mark.parametrize("kind", [mh.SoftmaxHead, mh.MultiLabelHead])
def test_a_weight_counts_as_so_many_rows(kind):
    head, counts = transparent(kind, 4), torch.randint(1, 5, (200,))
    truth = (torch.rand(200, 4) < 0.3).long() if head.multilabel else torch.randint(4, (200,))
    scores = torch.randn(200, 4).round(decimals=1)
    weighted = measure(head, scores, truth, 64, counts)
    repeated = measure(head, *(part.repeat_interleave(counts, 0) for part in (scores, truth)))
    for name, figure in repeated.items():
        if name not in ("rows", "intervals"):
            torch.testing.assert_close(weighted[name], figure)
    if head.multilabel:
        expected = peer.average_precision_score(truth, scores, sample_weight=counts)
        assert weighted["mean_average_precision"] == pytest.approx(expected, rel=1e-5)


def test_average_precision_past_its_limit_is_of_a_uniform_sample(monkeypatch):
    monkeypatch.setattr(sums, "MOST_SAMPLED_PROBABILITIES", 2000)
    truth = (torch.rand(20_000, 2) < 0.3).long()
    scores = torch.randn(20_000, 2) + 9 * truth * (torch.arange(20_000) < 2000)[:, None]  # only the first rows are easy
    figures = measure(transparent(mh.MultiLabelHead, 2), scores, truth, 500)
    assert figures["sampled_rows"] == 1000
    assert figures["mean_average_precision"] == pytest.approx(peer.average_precision_score(truth, scores), abs=0.05)


@pytest.mark.parametrize("seed", range(4))
def test_ranking_figures_against_scikit_learn_with_ties_and_weights(seed):
    torch.manual_seed(seed)
    for classes in (2, 7):
        truth, weight = torch.randint(classes, (300,)), torch.rand(300).double()
        scores = torch.randn(300, classes).double() + torch.eye(classes)[truth]
        scores = scores[:, :1].round(decimals=seed) * torch.eye(2)[0] if classes == 2 else scores
        figures, probs = measure(mh.SoftmaxHead(1, classes), scores, truth, 4, weight), scores.softmax(-1)
        if classes == 2:
            is_rarer = truth == (rarer := int(2 * truth.sum() <= 300))
            peers = {
                "roc_auc": peer.roc_auc_score,
                "average_precision": peer.average_precision_score,
                "brier": peer.brier_score_loss,
            }
            expected = {name: one(is_rarer, probs[:, rarer], sample_weight=weight) for name, one in peers.items()}
        else:
            expected = {
                "macro_auc": peer.roc_auc_score(truth, probs, multi_class="ovr", sample_weight=weight),
                "top_5_accuracy": peer.top_k_accuracy_score(truth, probs, k=5, sample_weight=weight),
            }
        assert {name: figures[name] for name in expected} == pytest.approx(expected, abs=1e-6)
        assert ("top_5_accuracy" in figures, "roc_auc" in figures) == (classes == 7, classes == 2)


@pytest.mark.parametrize("right", [0, 60, 70])
def test_the_interval_of_an_accuracy_is_wilsons(right):
    figures = measure(mh.SoftmaxHead(1, 3), torch.eye(3)[[0] * 70], (torch.arange(70) >= right).long())
    near(figures["intervals"]["accuracy"], stats.binomtest(right, 70).proportion_ci(method="wilson"), 1e-6)


def drawn(kind, classes, rows):
    scores = 2 * torch.randn(rows, classes) - torch.arange(classes)
    target = (
        torch.rand(rows, classes) < scores.sigmoid() if kind.multilabel else scores.softmax(-1).multinomial(1)[:, 0]
    )
    return measure(kind(1, classes), scores, target, 10**6)


@pytest.mark.parametrize(("kind", "classes"), [(mh.SoftmaxHead, 2), (mh.SoftmaxHead, 4), (mh.MultiLabelHead, 3)])
def test_the_intervals_hold_the_true_figure_about_95_times_in_100(kind, classes):
    true, trials = drawn(kind, classes, 200_000), [drawn(kind, classes, 150)["intervals"] for _ in range(300)]
    for name in true["intervals"]:
        assert 0.9 < sum(trial[name][0] <= true[name] <= trial[name][1] for trial in trials) / 300 < 0.99, name


def test_past_the_sample_memory_stays_and_the_intervals_are_of_all_rows(monkeypatch):
    truth = torch.randint(2, (40_000,))
    scores = torch.randn(40_000, 2) + torch.eye(2)[truth]
    whole = measure(head := mh.SoftmaxHead(1, 2), scores, truth)
    monkeypatch.setattr(sums, "MOST_SAMPLED_ROWS", 2000)
    with Watch() as watch:
        figures = measure(head, scores, truth)
    assert watch.largest < 2 * 4000 * 10
    assert (figures["sampled_rows"], figures["accuracy"]) == (4000, whole["accuracy"])
    near(figures["intervals"]["accuracy"], whole["intervals"]["accuracy"], 2e-4)
    low, high = figures["intervals"]["roc_auc"]
    assert low < whole["roc_auc"] < high


def test_a_rare_class_keeps_all_its_rows_in_the_sample(monkeypatch):
    monkeypatch.setattr(sums, "MOST_SAMPLED_ROWS", 10_000)
    truth = (torch.arange(100_000) % 500 == 0).long()
    scores = (torch.randn(100_000) + 2 * truth)[:, None] * torch.eye(2)[1]
    figures = measure(mh.SoftmaxHead(1, 2), scores, truth)
    assert figures["sampled_rows"] == 10_200
    assert figures["roc_auc"] == pytest.approx(peer.roc_auc_score(truth, scores[:, 1]), abs=0.003)
