"""The exact fit beside scikit-learn, to within 1e-4 of the optimum. See docs/benchmarks.md.

MANYHEADS_DATA=FOLDER python scripts/benchmarks/fit.py [PART ...] [--plot FILE]

A part is one of: a problem's name, loop, path, votes, scale. All run by default.
"""

import argparse
import math
import statistics
import time
import warnings

import numpy as np
import torch
from fit_peers import CORES, GOAL, estimator, path_seconds, seconds_of, settings, trials
from fit_problems import PROBLEMS, SHAPES, embeddings
from matplotlib.figure import Figure
from measure import in_fresh_process, least_seconds, measured, print_row, timed
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsOneClassifier

import manyheads as mh
from manyheads.estimator import HeadClassifier
from manyheads.plots.style import BLUE, MUTED, styled

ROUNDS_SECONDS, MOST_ROUNDS = 4, 8
SETTLING_SECONDS = 0.05  # for the other side's idle threads to stop spinning


def race(name):
    """The two sides take turns, so that a slow spell of the machine falls on both. Each one's least time counts."""
    problem = PROBLEMS[name]
    torch.set_num_threads(CORES)  # which Snap ML changes for the whole process
    features, target, head = problem.features, problem.target, problem.head()
    tight = mh.fit(problem.head(), features.astype(float), target, l2=problem.l2, tol=1e-7)
    optimum = problem.objective(tight.weight, tight.bias)
    classifier = HeadClassifier(problem.method, C=problem.c)
    sides = (lambda: mh.fit(head, features, target, l2=problem.l2), lambda: classifier.fit(features, target))
    result, ours = sides[0](), [[timed(side, 0.1)] for side in sides]

    reached = trials(problem, optimum)
    best = {trial: trial.seconds for trial in reached if trial.seconds <= 1.5 * reached[0].seconds}
    for _ in range(min(MOST_ROUNDS, 1 + int(ROUNDS_SECONDS / sum(best.values())))):
        for side, times in zip(sides, ours, strict=True):
            time.sleep(SETTLING_SECONDS)
            torch.set_num_threads(CORES)
            times.append(timed(side, max(0.1, min(best.values()) / 5)))
        for trial in best if sum(best.values()) < ROUNDS_SECONDS else ():
            best[trial] = min(best[trial], seconds_of(problem, trial.setting, trial.tol, 0.1)[0])
    peer, (seconds, estimator_seconds) = min(best, key=best.get), map(min, ours)

    gap = problem.objective(result.weight, result.bias) / optimum - 1
    assert result.converged
    assert gap <= GOAL
    print_row(
        name,
        milliseconds(seconds),
        f"{gap:.0e}",
        result.passes,
        milliseconds(best[peer]),
        f"{peer.setting}, tol {peer.tol:.0e}",
        f"**{best[peer] / seconds:.1f}**",
        f"{best[peer] / estimator_seconds:.1f}",
    )
    return best[peer] / seconds


def milliseconds(seconds):
    return f"{1000 * seconds:,.{1 if seconds < 0.02 else 0}f} ms"


def plot(ratios, file):
    with styled():
        figure = Figure(figsize=(6.5, 0.9 + 0.26 * len(ratios)))
        axes = figure.subplots()
        axes.axvline(1, color=MUTED, linewidth=1)
        axes.plot(ratios.values(), ratios.keys(), "o", color=BLUE)
        for name, ratio in ratios.items():
            offset = (7 if ratio >= 1 else -22, 0)  # away from the line
            axes.annotate(f"{ratio:.1f}", (ratio, name), offset, textcoords="offset points", va="center", fontsize=9)
        axes.set(xscale="log", xlim=(0.5, 100), xlabel="Times as fast as the best peer setting")
        axes.set_xticks([1, 3, 10, 30, 100], ["1", "3", "10", "30", "100"])
        axes.minorticks_off()
        axes.invert_yaxis()
        figure.savefig(file, dpi=110)


def loop():
    """500 small fits, each of a bootstrap sample and with a new head. The peer is at its best for the whole."""
    problem, rng = PROBLEMS["cancer"], np.random.default_rng(0)
    tight = mh.fit(problem.head(), problem.features.astype(float), problem.target, l2=problem.l2, tol=1e-7)
    best = trials(problem, problem.objective(tight.weight, tight.bias))[0]
    samples = [(problem.features[rows], problem.target[rows]) for rows in rng.integers(569, size=(500, 569))]
    sides = (
        lambda rows: mh.fit(problem.head(), *rows, l2=problem.l2),
        lambda rows: HeadClassifier().fit(*rows),
        lambda rows: estimator(problem, best.setting, best.tol).fit(*rows),
    )
    ours, ours_as_estimator, peer = (least_seconds(lambda side=side: list(map(side, samples)), 2) for side in sides)
    ratios = (f"**{peer / ours:.1f}**", f"{peer / ours_as_estimator:.1f}")
    print_row("500 bootstraps of cancer", milliseconds(ours), "", "", milliseconds(peer), str(best.setting), *ratios)


def path():
    problem, penalties = PROBLEMS["banking77"], np.logspace(-2, -8, 20).tolist()
    features, target, head = problem.features, problem.target, problem.head()
    with measured() as cost:
        results = mh.fit_path(head, features, target, l2=penalties)
    tight = mh.fit_path(head, features.astype(float), target, l2=penalties, tol=1e-7)
    optima = [problem.objective(one.weight, one.bias, one.l2) for one in tight]
    values = [problem.objective(one.weight, one.bias, one.l2) for one in results]
    gap = max(value / optimum - 1 for value, optimum in zip(values, optima, strict=True))

    peers, optimum_of = {}, dict(zip(penalties, optima, strict=True))
    for setting in reversed(list(settings(problem))):  # newton-cg first, whose time cuts the slow L-BFGS paths short
        peers[setting] = path_seconds(problem, setting, optimum_of, min(peers.values(), default=math.inf))
    peer = min(peers, key=peers.get)
    ours = (milliseconds(cost.seconds), f"{gap:.0e}", sum(one.passes for one in results))
    print_row("banking77 path", *ours, milliseconds(peers[peer]), peer, f"**{peers[peer] / cost.seconds:.1f}**", "")


def votes():
    problem, test = PROBLEMS["banking77-ovo"], embeddings("banking77", "test")[0].astype(np.float32)
    mh.fit(head := problem.head(), problem.features, problem.target, l2=problem.l2)
    peer = OneVsOneClassifier(LogisticRegression(C=problem.c), n_jobs=-1).fit(problem.features, problem.target)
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
    parser.add_argument("parts", nargs="*", default=[*PROBLEMS, "loop", "path", "votes", "scale"])
    parser.add_argument("--plot")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", module="sklearn")
    print_row("Problem", "Time", "Gap", "Passes", "Peer", "Its setting", "Ratio", "`HeadClassifier`", header=True)
    ratios = {name: race(name) for name in options.parts if name in PROBLEMS}
    if options.plot:
        plot(ratios, options.plot)
    for name in options.parts:
        if name not in PROBLEMS:
            {"loop": loop, "path": path, "votes": votes, "scale": scale}[name]()
    if SHAPES.keys() <= ratios.keys():
        print(f"\nGeometric mean over the shapes: {statistics.geometric_mean(map(ratios.get, SHAPES)):.1f}")
