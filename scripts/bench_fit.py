"""The exact fit beside scikit-learn, to within 1e-4 of the optimum. See docs/benchmarks.md.

MANYHEADS_DATA=FOLDER python scripts/bench_fit.py [PART ...] [--plot FILE]

A part is one of: a problem's name, path, votes, scale. All run by default.
"""

import argparse
import functools
import itertools
import os
import time
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from measure import in_fresh_process, least_seconds, measured, print_row
from scipy.special import log_softmax
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsOneClassifier, OneVsRestClassifier
from threadpoolctl import threadpool_limits

import manyheads as mh
from manyheads.data.mnist import mnist
from manyheads.report.style import BLUE, MUTED, ORANGE, styled

GOAL = 1e-4
TOLERANCES = (1e-3, 3e-4, 1e-4, 5e-5, 3e-5, 2e-5, 1e-5, 5e-6, 3e-6, 2e-6, 1e-6, 5e-7, 2e-7, 1e-7, 3e-8, 1e-8)


class Problem(NamedTuple):
    data: str
    method: str
    c: float
    solvers: dict  # the peer's, each with the loosest tolerance worth trying


PROBLEMS = {
    "mnist-softmax": Problem("mnist", "softmax", 1, {"newton-cg": 3e-5}),
    "mnist-ovr": Problem("mnist", "ovr", 1, {"newton-cholesky": 3e-4, "newton-cg": 1e-5}),
    "mnist-ovo": Problem("mnist", "ovo", 1, {"newton-cg": 3e-5}),
    "banking77-softmax": Problem("banking77", "softmax", 100, {"newton-cg": 3e-5, "lbfgs": 5e-6}),
    "banking77-ovr": Problem("banking77", "ovr", 100, {"lbfgs": 1e-6, "newton-cg": 3e-6}),
    "banking77-ovo": Problem("banking77", "ovo", 100, {"lbfgs": 5e-6, "newton-cg": 1e-5}),
    "goemotions": Problem("goemotions", "multilabel", 10, {"lbfgs": 1e-5, "newton-cg": 1e-4}),
    "tfidf-softmax": Problem("tfidf", "softmax", 10, {"newton-cg": 1e-3, "lbfgs": 1e-5}),
    "tfidf-ovr": Problem("tfidf", "ovr", 10, {"liblinear": 1e-3, "newton-cg": 1e-5, "lbfgs": 3e-6}),
}


@functools.cache
def load(data, part="train"):
    folder = Path(os.environ["MANYHEADS_DATA"])
    if data == "mnist":
        train = mnist(str(folder / data)).train
        return train.features.take().numpy(), train.target.numpy()
    if data == "tfidf":  # words and pairs of words
        table = pd.read_csv(folder / "banking77" / "train.csv")
        return TfidfVectorizer(ngram_range=(1, 2), dtype=np.float32).fit_transform(
            table.text
        ), table.category.factorize()[0]
    arrays = np.load(folder / data / f"{part}.npz")
    return arrays["features"].astype(np.float32), arrays["target"].astype(np.int64)


def new_head(method, features, target):
    return mh.METHODS[method](features.shape[1], target.shape[1] if target.ndim == 2 else int(target.max()) + 1)


def value(method, features, target, l2, weight, bias):
    """The objective in float64, by the formula, for either side's solution."""
    weight, bias = np.asarray(weight, dtype=float), np.asarray(bias, dtype=float)
    scores = features @ weight.T + bias
    if method == "softmax":
        loss = -log_softmax(scores, 1)[np.arange(len(target)), target].sum()
    elif method == "ovo":
        pairs = zip(itertools.combinations(range(target.max() + 1), 2), scores.T, strict=True)
        loss = sum(
            np.logaddexp(0, -own[target == a]).sum() + np.logaddexp(0, own[target == b]).sum() for (a, b), own in pairs
        )
    else:
        loss = np.logaddexp(
            0, np.where(target if target.ndim == 2 else np.eye(len(bias))[target], -scores, scores)
        ).sum()
    return loss / len(target) + l2 / 2 * np.square(weight).sum()


def cold_fit(problem):
    """The first fit of a process, with default settings."""
    features, target = load(problem.data)
    head, fit, trace = new_head(problem.method, features, target), mh.fit, []
    with measured() as cost:
        start = time.perf_counter()
        result = fit(
            head,
            features,
            target,
            l2=1 / (problem.c * len(target)),
            progress=lambda news: trace.append((time.perf_counter() - start, news.objective)),
        )
    return cost, result.weight.numpy(), result.bias.numpy(), result.iterations, result.passes, trace


def peer_fit(problem, solver, tol, threads):
    """Seconds, weights and biases. A bank's models are shared among `threads` processes."""
    # liblinear penalises the bias; a large constant feature makes that penalty negligible.
    model = LogisticRegression(C=problem.c, solver=solver, tol=tol, max_iter=100_000, intercept_scaling=10)
    if problem.method != "softmax":
        model = (OneVsOneClassifier if problem.method == "ovo" else OneVsRestClassifier)(model, n_jobs=threads)
    with threadpool_limits(threads), measured() as cost:
        model.fit(*load(problem.data))
    parts, sign = getattr(model, "estimators_", [model]), -1 if problem.method == "ovo" else 1
    return cost.seconds, *(
        sign * np.concatenate([getattr(part, name) for part in parts]) for name in ("coef_", "intercept_")
    )


def race(name):
    problem, cores = PROBLEMS[name], torch.get_num_threads()
    features, target = load(problem.data)
    l2 = 1 / (problem.c * len(target))
    objective = functools.partial(value, problem.method, features, target, l2)
    tight = mh.fit(new_head(problem.method, features, target), features.astype(float), target, l2=l2, tol=1e-8)
    optimum = objective(tight.weight, tight.bias)
    runs = sorted((in_fresh_process(cold_fit, problem) for _ in range(3)), key=lambda run: run[0].seconds)
    cost, weight, bias, iterations, passes, trace = runs[1]

    tried = []
    OneVsRestClassifier(LogisticRegression(), n_jobs=cores).fit(np.eye(8), np.arange(8) % 4)  # starts the workers
    for (solver, loosest), threads in itertools.product(
        problem.solvers.items(), {cores, 1} if problem.method == "softmax" else {cores}
    ):
        for tol in (tol for tol in TOLERANCES if tol <= loosest):
            seconds, *solution = peer_fit(problem, solver, tol, threads)
            tried.append(
                (
                    seconds,
                    objective(*solution) / optimum - 1,
                    f"{solver}, tol {tol:g}" + ", 1 thread" * (threads < cores),
                )
            )
            if tried[-1][1] <= GOAL or any(gap <= GOAL and before < seconds for before, gap, _ in tried):
                break
    peer_seconds, peer_gap, setting = min(one for one in tried if one[1] <= GOAL)

    width = new_head(problem.method, features, target).task(target, (len(target),)).width
    bare = "" if problem.data == "tfidf" else f"{1000 * bare_pass(torch.from_numpy(features), width):.0f} ms"
    ours = (
        f"{cost.seconds:.2f} s",
        f"{objective(weight, bias) / optimum - 1:.0e}",
        iterations,
        passes,
        bare,
        f"{cost.megabytes:.0f} MiB",
    )
    print_row(
        name, *ours, f"{peer_seconds:.1f} s", f"{peer_gap:.0e}", setting, f"**{peer_seconds / cost.seconds:.1f}**"
    )
    return [(seconds, reached / optimum - 1) for seconds, reached in trace], tried


def bare_pass(features, width):
    """The two plain products that any gradient needs."""
    weight = torch.randn(width, features.shape[1])
    return least_seconds(lambda: (features @ weight.T).T @ features)


def plot(curves, file):
    with styled():
        figure = Figure(figsize=(9, 2.3 * -(-len(curves) // 3) + 0.5))
        for place, (name, (trace, tried)) in enumerate(curves.items()):
            axes = figure.add_subplot(
                -(-len(curves) // 3),
                3,
                place + 1,
                title=name,
                xscale="log",
                yscale="log",
                ylim=(1e-6, 100),
                xlim=(0.02, 100),
            )
            axes.axhline(GOAL, color=MUTED, linestyle=":", linewidth=1, label="the goal")
            axes.plot(*np.array(trace).clip(1e-6).T, ".-", color=BLUE, markersize=4, label="manyheads, each iteration")
            axes.plot(
                *np.array([one[:2] for one in tried]).clip(1e-6).T,
                "o",
                color=ORANGE,
                markersize=4,
                clip_on=False,
                label="scikit-learn, each setting tried",
            )
            axes.set_xticks([0.1, 1, 10, 100], ["0.1", "1", "10", "100"])
            axes.set_yticks([1e-6, 1e-4, 1e-2, 1, 100], ["1e-6", "1e-4", "0.01", "1", "100"])
            axes.minorticks_off()
        figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=3)
        figure.supxlabel("Seconds", fontsize=9)
        figure.supylabel("Gap to the optimum, relative", fontsize=9)
        figure.savefig(file, dpi=110)


def path():
    """The peer is warm-started and, at each penalty, is timed only at the loosest tolerance that reaches the goal."""
    features, target = load("banking77")
    penalties, head = np.logspace(-2, -8, 20).tolist(), new_head("softmax", features, target)
    with measured() as cost:
        results = mh.fit_path(head, features, target, l2=penalties)
    objective = functools.partial(value, "softmax", features, target)
    optima = [
        objective(one.l2, one.weight, one.bias)
        for one in mh.fit_path(head, features.astype(float), target, l2=penalties, tol=1e-8)
    ]
    gap = max(
        objective(one.l2, one.weight, one.bias) / optimum - 1 for one, optimum in zip(results, optima, strict=True)
    )

    start, total, worst = {}, 0.0, 0.0
    # Under small penalties the peer's float32 steps stop gaining, so from 1e-6 down it is given float64.
    for l2, optimum in zip(penalties, optima, strict=True):
        own_features = features if l2 > 1e-6 else features.astype(float)
        for tol in (tol for tol in TOLERANCES if tol**2 <= 0.01 * l2 * optimum):
            peer = LogisticRegression(C=1 / (l2 * len(target)), tol=tol, solver="newton-cg", warm_start=True)
            vars(peer).update({name: part.copy() for name, part in start.items()})
            with threadpool_limits(1), measured() as step:
                peer.fit(own_features, target)
            if (reached := objective(l2, peer.coef_, peer.intercept_) / optimum - 1) <= GOAL:
                break
        start = {"coef_": peer.coef_, "intercept_": peer.intercept_}
        total, worst = total + step.seconds, max(worst, reached)
    ours = (
        f"{cost.seconds:.2f} s",
        f"{gap:.0e}",
        *(sum(getattr(one, name) for one in results) for name in ("iterations", "passes")),
    )
    print_row(
        "banking77 path",
        *ours,
        "",
        f"{cost.megabytes:.0f} MiB",
        f"{total:.1f} s",
        f"{worst:.0e}",
        "newton-cg, warm, 1 thread",
        f"**{total / cost.seconds:.1f}**",
    )


def votes():
    (features, target), (test, _) = load("banking77"), load("banking77", "test")
    mh.fit(head := new_head("ovo", features, target), features, target, l2=1 / (100 * len(target)))
    peer = OneVsOneClassifier(LogisticRegression(C=100), n_jobs=-1).fit(features, target)
    ours = least_seconds(lambda: head.predict(test))
    theirs = least_seconds(lambda: peer.predict(test), 2)
    times = f"{1000 * ours:.0f} ms against {1000 * theirs:.0f} ms"
    print(f"\nOne-vs-one predictions for {len(test):,} rows: {times}, {theirs / ours:.0f} times as fast.")


def scaled_fit(rows, width, classes, budget):
    torch.manual_seed(0)
    target, mixing = (
        torch.randint(classes, (rows,)),
        torch.randn(width, width) / torch.arange(1, width + 1)[:, None] ** 0.5,
    )
    means = 3 * torch.randn(classes, width) / width**0.5
    features = torch.cat(
        [((means[part] + torch.randn(len(part), width)) @ mixing).half() for part in target.split(10_000)]
    )
    head, fit = mh.SoftmaxHead(width, classes), mh.fit
    with measured() as cost:
        result = fit(head, features, target, l2=1e-4, memory_budget=budget)
    assert result.converged
    return f"{features.nbytes / 2**20:.0f} MiB", result.iterations, f"{cost.seconds:.2f} s", f"{cost.megabytes:.0f} MiB"


def scale():
    print()
    print_row(
        "Rows", "Features", "Classes", "Budget", "float16 features", "Iterations", "Time", "Peak memory", header=True
    )
    shapes = [(50_000, 128, 50), (500_000, 128, 50), (50_000, 1280, 50), (50_000, 128, 500)]
    for *shape, budget in [*((*shape, 1024) for shape in shapes), (*shapes[1], 64), (*shapes[3], 64)]:
        print_row(
            *(f"{size:,}" for size in shape), f"{budget:,} MiB", *in_fresh_process(scaled_fit, *shape, budget * 2**20)
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=[*PROBLEMS, "path", "votes", "scale"])
    parser.add_argument("--plot")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", module="sklearn")
    print_row(
        "Problem",
        "Time",
        "Gap",
        "Iterations",
        "Passes",
        "Bare pass",
        "Peak memory",
        "Peer",
        "Its gap",
        "Its setting",
        "Ratio",
        header=True,
    )
    curves = {name: race(name) for name in options.parts if name in PROBLEMS}
    if options.plot:
        plot(curves, options.plot)
    for name in options.parts:
        if name not in PROBLEMS:
            {"path": path, "votes": votes, "scale": scale}[name]()
