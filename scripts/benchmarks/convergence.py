"""Whether `converged` is true, on the tests' hard problems with seeds that they do not use. See docs/benchmarks.md.

PYTHONPATH=tests python scripts/benchmarks/convergence.py
"""

import warnings
from collections import Counter

from measure import print_row
from reference import awkward_problem, outlier_problem

import manyheads as mh
from manyheads.solver import problem as solver_problem

FIRST_SEED, SMALL_ENTRIES = 7000, solver_problem._SMALL_ENTRIES


def outcome(draw, seed):
    solver_problem._SMALL_ENTRIES = SMALL_ENTRIES if seed // 4 % 2 else 0  # half take the route of large problems
    problem = draw(seed)
    result = mh.fit(problem.head(), problem.features, problem.target, l2=problem.l2, sample_weight=problem.weight)
    if not result.converged:
        return "not converged"
    try:
        optimum = problem.optimum()
    except AssertionError:
        return "no reference"
    return "beyond" if problem.value(result.weight, result.bias) - optimum > 1e-4 * abs(optimum) else "within"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print_row("Problems", "Within 1e-4", "Beyond it", "Not `converged`", "The reference failed", header=True)
    for name, draw, count in (("Ill-conditioned", awkward_problem, 1200), ("With outliers", outlier_problem, 200)):
        counts = Counter(outcome(draw, seed) for seed in range(FIRST_SEED, FIRST_SEED + count))
        print_row(name, *(f"{counts[kind]:,}" for kind in ("within", "beyond", "not converged", "no reference")))
