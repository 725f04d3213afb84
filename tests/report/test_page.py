import re
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from helpers import blobs, train

from manyheads.plots.drawing import draw_reliability
from manyheads.plots.style import as_svg, styled
from manyheads.report.charts import figure_of

pytestmark = pytest.mark.usefixtures("in_tmp")
NAMES = ["<b>", "$x$", "večer", "类别", "_a\\frac{[/red]"]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.in_figure, self.figure_texts, self.texts = False, [], []
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.in_figure = tag == "text"

    def handle_data(self, text):
        (self.figure_texts if self.in_figure else self.texts).append(text)


@pytest.mark.parametrize("method", ["ovr", "multilabel"])
def test_names_show_as_typed_in_a_page_that_needs_no_network(method, capsys):
    features, target = blobs(400, 2, 5, multilabel=method == "multilabel")
    np.savez("a.npz", features=features, target=target, classes=NAMES)
    assert train("data=file", "data.path=a.npz", f"method={method}")["warnings"] == []
    page, output = Page("run/report.html"), capsys.readouterr().out
    for name in NAMES:
        assert page.figure_texts.count(name) >= 2
        assert name in page.texts
        assert name in output
    assert not re.search(r'(src|href)="(?!data:|#)|<script|<link', Path("run/report.html").read_text())
    assert ("Precision against recall" in page.texts) == (method == "multilabel")


@pytest.mark.parametrize("classes", [77, 1000, 1200])
def test_the_page_stays_small(classes):
    features, target = blobs(4 * classes, 8, classes, distance=2)
    np.savez("a.npz", features=features, target=target)
    np.savez("v.npz", features=features[:500], target=target[:500])
    metrics = train("data=file", "data.path=a.npz", "data.val_path=v.npz", "l2=0.001")
    assert Path("run/report.html").stat().st_size < 3e6
    assert "Most confused pairs" in Page("run/report.html").texts
    assert ("confusion_matrix" in metrics["test"]) == (classes <= 1000)


@pytest.mark.parametrize("counts", [[50, 50], [50, 2], [2, 2]])
def test_the_reliability_diagram_keeps_its_height_whatever_the_bins_hold(counts):
    bins = {"count": counts, "confidence": [0.2, 0.9], "frequency": [0.3, 0.8]}
    curves = {"Test": {"reliability": bins, "calibration_error": 0.1}}
    with styled():
        as_svg(figure := figure_of((4.4, 4.4), lambda axes: draw_reliability(axes, curves)))
    assert figure.axes[0].get_position().height > 0.5
