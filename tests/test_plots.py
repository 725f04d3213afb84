"""What each plot draws, against the head's own answers and scikit-learn's."""

import matplotlib
import numpy as np
import pytest
import torch
from helpers import blobs, near
from matplotlib import pyplot
from sklearn import metrics

import manyheads as mh
from manyheads import data, plots

matplotlib.use("agg")


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    pyplot.close("all")


def fitted(method, rows):
    head = mh.METHODS[method](rows[0].shape[1], rows[1].shape[1] if method == "multilabel" else int(rows[1].max()) + 1)
    mh.fit(head, *rows, l2=0.001)
    return head


def toy(method):
    split = (data.toy2d_tags if method == "multilabel" else data.toy2d)().train
    return split.features, split.target


@pytest.mark.parametrize("plot", [plots.decision_regions, plots.confusion_matrix, plots.reliability, plots.roc])
@pytest.mark.parametrize("method", mh.METHODS)
def test_each_plot_takes_each_head_a_model_and_axes(method, plot, tmp_path):
    head, settings = fitted(method, rows := toy(method)), dict(matplotlib.rcParams)
    plot(head, *rows).figure.savefig(tmp_path / "own.png")
    assert dict(matplotlib.rcParams) == settings
    model, given = mh.Model(head, [rf"$\oops{index}$" for index in range(head.num_classes)]), pyplot.subplots()[1]
    labels = rows[1] if head.multilabel else [model.classes[index] for index in rows[1]]
    assert plot(model, rows[0], labels, ax=given) is given
    given.figure.savefig(tmp_path / "given.png")
    assert given.has_data()


def test_one_vs_rest_shows_where_none_and_several_say_yes():
    axes = plots.decision_regions(fitted("ovr", rows := toy("ovr")), *rows, names="ABCD")
    legend = " ".join(text.get_text() for text in axes.get_legend().texts).lower()
    assert "no " in legend
    assert "several" in legend


def test_the_confusion_matrix_holds_scikit_learns_counts():
    head = fitted("softmax", rows := blobs(distance=0.5))
    counts = metrics.confusion_matrix(rows[1], head.predict(rows[0]))
    near(np.asarray(plots.confusion_matrix(head, *rows).images[0].get_array()), counts / counts.sum(1)[:, None], 1e-6)


def test_the_roc_curve_has_scikit_learns_area():
    head = fitted("softmax", rows := blobs(classes=2, distance=0.3))
    curve = max(plots.roc(head, *rows).lines, key=lambda line: len(line.get_xdata()))
    near(metrics.auc(*curve.get_data()), metrics.roc_auc_score(rows[1], head.predict_proba(rows[0])[:, 1]), 2e-3)


def test_the_bars_of_the_temperatures_are_the_softmaxes():
    logits = torch.tensor([3.0, 2.0, -1.0])
    heights = [bar.get_height() for bar in plots.temperatures(logits, [0.5, 2], names="abc").patches]
    near(heights, torch.cat([(logits / 0.5).softmax(0), (logits / 2).softmax(0)]), 1e-6)


def test_what_is_refused():
    head, rows = mh.SoftmaxHead(5, 4), blobs()
    for call, message in [
        (lambda: plots.decision_regions(head, *rows), "two features"),
        (lambda: plots.confusion_matrix(head, *rows, names="ab"), "names has 2"),
        (lambda: plots.roc(head, rows[0], torch.zeros(200, dtype=torch.long)), "all alike"),
        (lambda: plots.temperatures(rows[0]), "one row of logits"),
    ]:
        with pytest.raises(mh.InputError, match=message):
            call()
