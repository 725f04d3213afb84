"""scikit-learn and, if they are installed, Intel's extension of it and Snap ML, each at its best on one problem."""

import itertools
import math
import os
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np
from measure import measured, timed
from scipy import sparse
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsOneClassifier, OneVsRestClassifier
from threadpoolctl import threadpool_limits

GOAL = 1e-4
CORES = os.cpu_count()
MOST_CHOLESKY_WEIGHTS = 2000  # in one model. Each of that solver's steps builds and factors their whole Hessian.


class Setting(NamedTuple):
    intel: bool
    solver: str
    threads: int

    def __str__(self):
        name = f"Intel's {self.solver}" if self.intel else self.solver
        return f"{name}, 1 thread" if self.threads == 1 else name


class Trial(NamedTuple):
    seconds: float
    gap: float
    setting: Setting
    tol: float
    model: object


def settings(problem):
    """Each setting that can solve the problem."""
    is_sparse, is_wrapped = sparse.issparse(problem.features), problem.is_wrapped
    weights = problem.features.shape[1] * (1 if is_wrapped or problem.is_binary else problem.classes)
    # The models of one-vs-rest and one-vs-one are shared among processes, which always pays.
    thread_counts = [CORES] if is_wrapped else [CORES, 1]
    for solver, threads in itertools.product(["lbfgs", "newton-cg"], thread_counts):
        yield Setting(False, solver, threads)
        if solver == "lbfgs" and not is_sparse and find_spec("sklearnex"):  # its newton-cg returns scikit-learn's fit
            yield Setting(True, solver, threads)
    if weights <= MOST_CHOLESKY_WEIGHTS:
        yield from (Setting(False, "newton-cholesky", threads) for threads in thread_counts)
    if is_wrapped or problem.is_binary:
        yield Setting(False, "liblinear", CORES if is_wrapped else 1)
    if problem.is_binary and find_spec("snapml"):  # for more classes it fits one-vs-rest, which is another objective
        yield from (Setting(False, "snapml", threads) for threads in thread_counts)


class SnapRegression:
    """It reports no intercept, so it is given a large constant column. It is not charged for adding that."""

    CONSTANT, widened = 10, {}

    def __init__(self, c, tol, threads):
        from snapml import LogisticRegression

        self.model = LogisticRegression(regularizer=1 / c, tol=tol, max_iter=2000, n_jobs=threads)

    def fit(self, features, target):
        if id(features) not in self.widened:
            constant = np.full((features.shape[0], 1), self.CONSTANT, features.dtype)
            stack = partial(sparse.hstack, format="csr") if sparse.issparse(features) else np.hstack
            self.widened[id(features)] = features, stack([features, constant])
        weight = self.model.fit(self.widened[id(features)][1], target).coef_.reshape(1, -1)
        self.coef_, self.intercept_ = weight[:, :-1], weight[:, -1] * self.CONSTANT
        return self


def estimator(problem, setting, tol):
    if setting.solver == "snapml":
        return SnapRegression(problem.c, tol, setting.threads)
    options = {"C": problem.c, "solver": setting.solver, "tol": tol, "max_iter": 10_000}
    if setting.solver == "liblinear":  # which penalises the bias; a large constant feature makes that negligible
        options["intercept_scaling"] = 10
    if setting.intel:
        from sklearnex.linear_model import LogisticRegression as IntelRegression

        model = IntelRegression(**options, n_jobs=1 if problem.is_wrapped else setting.threads)
    else:
        model = LogisticRegression(**options)
    if not problem.is_wrapped:
        return model
    return (OneVsOneClassifier if problem.method == "ovo" else OneVsRestClassifier)(model, n_jobs=setting.threads)


def solution(problem, model):
    """The weight and bias in the layout of the head."""
    parts = getattr(model, "estimators_", [model])
    weight, bias = (np.concatenate([getattr(part, name) for part in parts]) for name in ("coef_", "intercept_"))
    if problem.is_binary:
        return np.concatenate([-weight, weight]) / 2, np.concatenate([-bias, bias]) / 2
    return (-weight, -bias) if problem.method == "ovo" else (weight, bias)


def seconds_of(problem, setting, tol, patience):
    """The least time of a fit, and the fitted model."""
    model = estimator(problem, setting, tol)
    with threadpool_limits(setting.threads):
        return timed(lambda: model.fit(problem.features, problem.target), patience), model


def tightened(attempt, setting):
    """The trials `attempt(setting, tol)`, by powers of ten until one reaches the goal, and then in the last step."""
    loosest = 6 if setting.intel else -1  # Intel's L-BFGS reaches the goal at far looser tolerances
    for power in range(loosest, -10, -1):
        yield (trial := attempt(setting, 10.0**power))
        if trial.gap <= GOAL:
            break
    else:
        return
    for factor in (5, 3, 2):
        yield (trial := attempt(setting, factor * 10.0**power))
        if trial.gap <= GOAL:
            return


def trials(problem, optimum):
    """Those that reach the goal, fastest first. A setting is given up once it has missed in more time than that."""

    def attempt(setting, tol):
        seconds, model = seconds_of(problem, setting, tol, patience=0.03)
        return Trial(seconds, problem.objective(*solution(problem, model)) / optimum - 1, setting, tol, model)

    searches = {setting: tightened(attempt, setting) for setting in settings(problem)}
    for setting in searches:  # so that no trial pays for starting workers and loading libraries
        estimator(problem, setting, 0.1).fit(np.eye(16), np.arange(16) % (2 if problem.is_binary else 8))
    reached, last_miss = [], dict.fromkeys(searches, 0.0)
    while last_miss and not any(one.seconds < min(last_miss.values()) for one in reached):
        setting = min(last_miss, key=last_miss.get)
        trial = next(searches[setting], None)
        if trial is None:
            del last_miss[setting]
        elif trial.gap <= GOAL:
            reached.append(trial)
        else:
            last_miss[setting] = trial.seconds
    return sorted(reached)


def path_seconds(problem, setting, optima, limit):
    """The time of warm-started fits for the penalties of `optima`, or infinity once that must exceed `limit`.

    At each penalty, only the fastest trial that reaches the goal counts.
    """
    start, total = None, 0.0
    for l2, optimum in optima.items():
        reached = []
        for trial in tightened(partial(_warm_trial, problem, l2, optimum, start), setting):
            if trial.gap <= GOAL:
                reached.append(trial)
            elif total + trial.seconds > limit:
                break
        if not reached:
            return math.inf
        start, total = min(reached).model, total + min(reached).seconds
    return total


def _warm_trial(problem, l2, optimum, start, setting, tol):
    # Under small penalties the peer stalls in float32, so from 1e-6 down it is given float64.
    features = problem.features if l2 > 1e-6 else problem.features.astype(float)
    model = estimator(problem, setting, tol).set_params(C=1 / (l2 * len(problem.target)), warm_start=True)
    if start is not None:
        model.coef_, model.intercept_ = start.coef_.astype(features.dtype), start.intercept_.astype(features.dtype)
    with threadpool_limits(setting.threads), measured() as cost:
        model.fit(features, problem.target)
    return Trial(cost.seconds, problem.objective(model.coef_, model.intercept_, l2) / optimum - 1, setting, tol, model)
