"""The fit under L1, beside the peers that are installed, to within 1e-4 of the optimum. See docs/benchmarks.md.

MANYHEADS_DATA=FOLDER python scripts/benchmarks/l1.py [PROBLEM ...]
"""

import math
import multiprocessing
import statistics
import sys
import warnings
from importlib.util import find_spec

import numpy as np
from fit_problems import PROBLEMS
from measure import print_row, timed
from scipy import sparse
from sklearn.linear_model import LogisticRegression

import manyheads as mh

GOAL, SHARE_OF_LARGEST = 1e-4, 0.01
PATIENCE = 40  # seconds for one peer to find its tolerance
ONE_SCORE = {name: PROBLEMS[name] for name in ("cancer", "adult", "goemotions-binary", "reuters-binary", "wide-binary")}
L1_PROBLEMS = ONE_SCORE | {name: PROBLEMS[name] for name in ("digits", "banking77")}


def by_column(features):
    """As coordinate descent wants them. The peers are not charged for this copy."""
    return sparse.csc_matrix(features, dtype=float) if sparse.issparse(features) else np.asfortranarray(features, float)


def sklearn_fit(solver):
    def prepare(features, target, l1):
        model = LogisticRegression(C=1 / (l1 * len(target)), l1_ratio=1, solver=solver, max_iter=100_000)
        model.set_params(intercept_scaling=100)  # liblinear penalises the bias
        return lambda tol: (model.set_params(tol=tol).fit(features, target).coef_, model.intercept_)

    return prepare


def skglm_fit(features, target, l1):
    from skglm import SparseLogisticRegression

    features, model = by_column(features), SparseLogisticRegression(alpha=l1, max_iter=100)
    return lambda tol: (model.set_params(tol=tol).fit(features, target).coef_, np.atleast_1d(model.intercept_))


def adelie_fit(features, target, l1):
    import adelie

    features = by_column(features)
    matrix = adelie.matrix.sparse(features) if sparse.issparse(features) else features

    def fit(tol):
        glm, tols = adelie.glm.binomial(1.0 * target), {"tol": tol / 100, "irls_tol": tol / 100}
        state = adelie.grpnet(matrix, glm, lmda_path=np.array([l1]), progress_bar=False, **tols)
        return state.betas[-1].toarray(), np.atleast_1d(state.intercepts[-1])

    return fit


def cyanure_fit(features, target, l1):
    from cyanure.estimators import Classifier

    features = sparse.csr_matrix(features) if sparse.issparse(features) else features

    def fit(tol):
        model = Classifier("logistic", "l1", lambda_1=l1, tol=tol, max_iter=100_000, verbose=False)
        model.fit(features, target)
        return model.coef_.reshape(features.shape[1], -1).T, np.atleast_1d(model.intercept_).ravel()

    return fit


PEERS = {"saga": sklearn_fit("saga"), "liblinear": sklearn_fit("liblinear")}
PEERS |= {"skglm": skglm_fit, "adelie": adelie_fit, "cyanure": cyanure_fit}
TWO_CLASSES_ONLY, OF_SKLEARN = ("liblinear", "skglm", "adelie"), ("saga", "liblinear")


def objective(problem, l1, weight, bias):
    if len(weight) == 1:
        weight, bias = np.concatenate([-weight, weight]) / 2, np.concatenate([-bias, bias]) / 2
    return problem.objective(weight, bias, l2=0) + l1 * np.abs(np.asarray(weight, float)).sum()


def peer_seconds(problem, peer, l1, optimum):
    """At the loosest tolerance that reaches the goal."""
    warnings.simplefilter("ignore")
    fit = PEERS[peer](problem.features, problem.target, l1)
    for tol in np.logspace(-1, -9, 17):
        if objective(problem, l1, *fit(tol)) <= optimum * (1 + GOAL):
            return timed(lambda tol=tol: fit(tol), 0.5)
    return math.inf


def within_patience(*arguments):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        try:
            return pool.apply_async(peer_seconds, arguments).get(PATIENCE)
        except multiprocessing.TimeoutError:
            return math.inf


def race(name):
    problem = L1_PROBLEMS[name]
    features, target, head = problem.features, problem.target, problem.head()
    classes = np.eye(problem.classes)[target]
    l1 = SHARE_OF_LARGEST * np.abs(features.T @ (classes - classes.mean(0))).max() / len(target)
    tight = mh.fit(problem.head(), features.astype(float), target, l1=l1, l2=0, tol=1e-7)
    optimum = objective(problem, l1, tight.weight, tight.bias)
    result = mh.fit(head, features, target, l1=l1, l2=0)
    assert result.converged
    assert objective(problem, l1, result.weight, result.bias) <= optimum * (1 + GOAL)
    ours = timed(lambda: mh.fit(head, features, target, l1=l1, l2=0), 1)
    usable = [peer for peer in PEERS if problem.is_binary or peer not in TWO_CLASSES_ONLY]
    times = {
        peer: within_patience(problem, peer, l1, optimum) for peer in usable if peer in OF_SKLEARN or find_spec(peer)
    }
    shown = [f"{1000 * times[peer]:,.1f}" if peer in times else "" for peer in PEERS]
    ratios = [
        min((times[peer] for peer in times if (peer in OF_SKLEARN) == own), default=math.inf) / ours for own in (0, 1)
    ]
    print_row(
        name,
        f"{int(result.weight.count_nonzero()):,}",
        f"{1000 * ours:,.1f}",
        *shown,
        *(f"{one:.1f}" for one in ratios),
    )
    return ratios


if __name__ == "__main__":
    print_row("Problem", "Weights kept", "manyheads, ms", *PEERS, "Ratio to the others", "To scikit-learn", header=True)
    ratios = {name: race(name) for name in sys.argv[1:] or L1_PROBLEMS}
    if ONE_SCORE.keys() <= ratios.keys():
        means = [statistics.geometric_mean(ratios[name][side] for name in ONE_SCORE) for side in (0, 1)]
        print(f"\nGeometric means for one score: {means[0]:.2f} and {means[1]:.1f}")
