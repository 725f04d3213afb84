import numpy as np
import pytest
import sklearn
from helpers import blobs, near, needs_whole_install
from scipy import sparse
from sklearn.datasets import load_iris
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.multiclass import OneVsOneClassifier, OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import manyheads as mh
from manyheads.estimator import HeadClassifier


def data(classes=4, multilabel=False):
    features, target = blobs(101, classes=classes, multilabel=multilabel)
    return features.double().numpy(), target.int().numpy() if multilabel else np.array(
        ["zebra", "ant", "ant eater", "bee"]
    )[target]


def peer(**settings):
    return LogisticRegression(solver="newton-cholesky", tol=1e-12, **settings)


@pytest.mark.filterwarnings("ignore::manyheads.DataWarning")
@parametrize_with_checks(
    [HeadClassifier(method) for method in ("softmax", "ovr", "ovo")] + [HeadClassifier(l1_ratio=0.5)]
)
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize(
    "settings", [{}, {"class_weight": "balanced"}, {"class_weight": {"ant": 3}, "fit_intercept": False}]
)
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_it_replaces_logistic_regression(classes, settings, form):
    if settings.get("class_weight") == "balanced" and sklearn.__version__.startswith("1.6"):
        pytest.skip("scikit-learn balances by the rows' weights only since 1.7")
    (features, target), weight = data(classes), np.linspace(0.1, 3, 101)
    ours, theirs = (
        kind(C=0.5, **settings).fit(form(features), target, sample_weight=weight) for kind in (HeadClassifier, peer)
    )
    assert list(ours.classes_) == list(theirs.classes_)
    near(ours.coef_, theirs.coef_, 1e-7)
    near(ours.intercept_, theirs.intercept_, 1e-7)
    near(ours.decision_function(features), theirs.decision_function(features), 1e-6)
    near(ours.predict_proba(features), theirs.predict_proba(features), 1e-7)


@pytest.mark.parametrize(("method", "multilabel"), [("ovr", False), ("ovr", True), ("ovo", False)])
def test_it_replaces_the_wrappers(method, multilabel):
    features, target = data(multilabel=multilabel)
    ours = HeadClassifier(method, C=2).fit(features, target)
    theirs = {"ovr": OneVsRestClassifier, "ovo": OneVsOneClassifier}[method](peer(C=2)).fit(features, target)
    near(ours.coef_, np.concatenate([one.coef_ for one in theirs.estimators_]), 1e-7)
    assert np.mean(ours.predict(features) == theirs.predict(features)) > (0.95 if method == "ovo" else 0.999)
    if method == "ovr":
        near(ours.predict_proba(features), theirs.predict_proba(features), 1e-7)


def test_a_pipeline_in_a_grid_search():
    grid = {"headclassifier__C": [1e-4, 1], "headclassifier__method": ["softmax", "ovo"]}
    search = GridSearchCV(make_pipeline(StandardScaler(), HeadClassifier()), grid, scoring="neg_log_loss", cv=3).fit(
        *data()
    )
    assert search.best_params_["headclassifier__C"] == 1


def test_stopping_short_raises_scikit_learns_warning():
    with pytest.warns(ConvergenceWarning):
        HeadClassifier(max_iter=1).fit(*data())


def test_a_saved_classifier_keeps_the_names_of_its_columns_and_classes(tmp_path):
    needs_whole_install()
    frame, target = load_iris(return_X_y=True, as_frame=True)
    classifier = HeadClassifier().fit(frame, target + 5)
    classifier.to_model().save(tmp_path / "model")
    model = mh.load(tmp_path / "model")
    assert model.predict(frame.iloc[:, ::-1]).tolist() == classifier.predict(frame).tolist()
    with pytest.raises(mh.InputError, match="no column 'sepal length"):
        model.predict(frame.iloc[:, 1:])


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("ratio", [0.5, 1])
def test_l1_ratio_is_scikit_learns(classes, ratio):
    features, target = data(classes)
    theirs = LogisticRegression(C=0.1, l1_ratio=ratio, solver="saga", tol=1e-12, max_iter=10_000)
    if sklearn.__version__.startswith("1.6"):
        theirs.set_params(penalty="elasticnet")
    near(HeadClassifier(C=0.1, l1_ratio=ratio).fit(features, target).coef_, theirs.fit(features, target).coef_, 1e-6)


def test_a_warm_start_goes_on_from_the_last_fit_unless_its_shape_differs():
    classifier = HeadClassifier(warm_start=True, tol=1e-6)
    assert classifier.fit(*data()).n_iter_ > 2
    assert classifier.fit(*data()).n_iter_ == 0
    assert classifier.fit(*data(3)).n_iter_ > 2


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("shape", [(20, 3), (9000, 130), (100, 2000)])
def test_a_fit_that_meets_no_number_leaves_no_model(shape, bad):
    features, target = np.random.default_rng(0).normal(size=shape), np.arange(shape[0]) % 3
    classifier = HeadClassifier().fit(features, target)
    features[11, 1] = bad
    with pytest.raises(ValueError, match="row 11, column 1"):
        classifier.fit(features, target + 7)
    with pytest.raises(ValueError, match="not fitted"):
        classifier.predict(features[:2])
