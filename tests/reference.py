"""Independent float64 answers: the objective written out plainly, and Newton's method on it with the full Hessian."""

import itertools
from dataclasses import dataclass

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import expit, logsumexp, softmax
from threadpoolctl import threadpool_limits

import manyheads as mh

_LEAST_DAMPING = 1e-14


@dataclass
class Problem:
    method: str
    features: np.ndarray
    target: np.ndarray
    classes: int
    l2: float
    weight: np.ndarray
    bias: bool = True
    l1: float = 0.0

    def head(self):
        return mh.METHODS[self.method](self.features.shape[1], self.classes, self.bias, dtype=torch.float64)

    def binary_problems(self):
        """The rows and the 0-or-1 target of each score of a bank."""
        if self.method == "ovo":
            pairs = itertools.combinations(range(self.classes), 2)
            return [(np.isin(self.target, pair), self.target == pair[0]) for pair in pairs]
        table = self.target if self.method == "multilabel" else np.eye(self.classes)[self.target]
        return [(np.ones(len(table), bool), column) for column in table.T]

    def value(self, weight, bias):
        weight, bias = (np.asarray(part, dtype=float) for part in (weight, bias))
        scores, share = self.features.astype(float) @ weight.T + bias, self.weight / self.weight.sum()
        if self.method == "softmax":
            loss = share @ _cross_entropy(scores, self.target[:, None] == np.arange(self.classes))
        else:
            parts = zip(scores.T, self.binary_problems(), strict=True)
            loss = sum((share * rows) @ np.logaddexp(0, np.where(yes, -own, own)) for own, (rows, yes) in parts)
        return loss + self.l2 / 2 * np.square(weight).sum() + self.l1 * np.abs(weight).sum()

    def l1_optimum(self):
        """By SciPy's L-BFGS-B and autograd, with each weight as the difference of two that are not negative."""
        head, features = self.head(), torch.from_numpy(self.features).double()
        shape, size = head.weight.shape, head.weight.numel()
        share, scale = torch.from_numpy(self.weight / self.weight.sum()), features.std(0).clamp(min=1e-9)
        features = features - features.mean(0) * self.bias

        def value_and_gradient(flat):
            flat = torch.from_numpy(flat).requires_grad_()
            up, down = flat[: 2 * size].view(2, *shape) / scale
            scores = features @ (up - down).T + flat[2 * size :] * self.bias
            if self.method == "softmax":
                loss = share @ torch.nn.functional.cross_entropy(scores, torch.tensor(self.target), reduction="none")
            else:
                rows, yes = (torch.from_numpy(np.stack(part, 1)) for part in zip(*self.binary_problems(), strict=True))
                loss = (
                    share @ (torch.nn.functional.softplus(scores.where(yes == 0, -scores), threshold=40) * rows)
                ).sum()
            value = loss + self.l2 / 2 * (up - down).square().sum() + self.l1 * (up + down).sum()
            return value.item(), torch.autograd.grad(value, flat)[0].numpy()

        bounds = [(0, None)] * (2 * size) + [(None, None)] * shape[0]
        options = {"ftol": 1e-14, "gtol": 1e-10, "maxiter": 3000}
        with threadpool_limits(1):
            return minimize(value_and_gradient, np.zeros(len(bounds)), jac=True, bounds=bounds, options=options).fun

    def optimum(self):
        features, share = self.features.astype(float), self.weight / self.weight.sum()
        if self.bias:
            features = np.column_stack([features - share @ features, np.ones(len(features))])
        ridge = np.append(np.full(self.features.shape[1], self.l2), [0.0] * self.bias)
        if self.method == "softmax":
            present = np.unique(self.target) if self.bias else np.arange(self.classes)
            return _softmax_optimum(features, self.target[:, None] == present, share, ridge)
        return sum(
            _binary_optimum(features[rows], yes[rows], share[rows], ridge)
            for rows, yes in self.binary_problems()
            if len(np.unique(yes[rows])) == 2 or not self.bias
        )


def _binary_optimum(features, yes, share, ridge):
    signed = features * np.where(yes, -1, 1)[:, None]

    def derivatives(point):
        wrong = signed @ point
        curvature = share * expit(wrong) * expit(-wrong)
        return signed.T @ (share * expit(wrong)), (signed.T * curvature) @ signed

    return _newton(lambda point: share @ np.logaddexp(0, signed @ point), derivatives, ridge)


def _softmax_optimum(features, one_hot, share, ridge):
    classes, width = one_hot.shape[1], features.shape[1]

    def scores(point):
        return features @ point.reshape(classes, width).T

    def derivatives(point):
        probs = softmax(scores(point), axis=1)
        residuals = np.where(one_hot, -(probs * ~one_hot).sum(1, keepdims=True), probs)
        hessian = np.zeros((classes, width, classes, width))
        for a, b in itertools.combinations(range(classes), 2):
            block = (features.T * (share * probs[:, a] * probs[:, b])) @ features
            hessian[a, :, b] = hessian[b, :, a] = -block
            hessian[a, :, a] += block
            hessian[b, :, b] += block
        return ((residuals.T * share) @ features).ravel(), hessian.reshape(classes * width, -1)

    return _newton(lambda point: share @ _cross_entropy(scores(point), one_hot), derivatives, np.tile(ridge, classes))


def _cross_entropy(scores, one_hot):
    """log(1 + the odds of all other classes), which keeps its digits where the loss is nearly 0."""
    odds = np.where(one_hot, -np.inf, scores - scores[one_hot][:, None])
    return np.logaddexp(0, logsumexp(odds, axis=1))


def _newton(loss, derivatives, ridge):
    """The least value. It ends only where both Newton's step and the scaled gradient show nothing left, down to
    rounding or for 50 steps on end. Otherwise it raises."""

    def value(point):
        return loss(point) + ridge @ point**2 / 2

    point, damping, quiet_steps = np.zeros(len(ridge)), _LEAST_DAMPING, 0
    for _ in range(500):
        gradient, hessian = derivatives(point)
        gradient, hessian = gradient + ridge * point, hessian + np.diag(ridge)
        scale, before = 1 / np.sqrt(hessian.diagonal() + 1e-300), value(point)
        scaled = hessian * scale * scale[:, None] + damping * np.eye(len(scale))
        step = scale * np.linalg.solve(scaled, -scale * gradient)
        left = max(abs(gradient @ step), np.square(scale * gradient).sum()) / before
        quiet_steps = quiet_steps + 1 if left <= 1e-8 else 0
        if (damping == _LEAST_DAMPING and left <= 1e-14) or quiet_steps == 50:
            return before
        lengths = (0.5**halvings for halvings in range(40))
        # A gain may be too small to show, as while a row with an extreme value moves out of the way.
        length = next((t for t in lengths if value(point + t * step) <= before * (1 + 1e-14)), 0)
        point = point + length * step
        damping = max(_LEAST_DAMPING, damping / 100 if length > 1e-3 else damping * 1000)
    raise AssertionError("the reference did not converge")


def awkward_problem(seed, size=1):
    """A seeded problem with a random choice of the things that trouble solvers. `size` multiplies rows and columns."""
    rng = np.random.default_rng(seed)
    method = list(mh.METHODS)[seed % 4]
    rows, width = int(rng.choice([25, 120, 600])) * size**2, int(rng.choice([3, 12, 40])) * size
    classes = int(rng.integers(2, 8))
    target = rng.choice(classes, rows, p=rng.dirichlet(np.full(classes, rng.choice([0.4, 5]))))
    target[:2] = 0, 1
    means = rng.normal(size=(classes, width)) * rng.choice([0.3, 2, 8]) / np.sqrt(width)
    if rng.random() < 0.3:  # classes in clusters that are far apart
        means += 20 / np.sqrt(width) * rng.normal(size=(2, width))[np.arange(classes) % 2]
    features = means[target] + (
        rng.standard_t(3, (rows, width)) if rng.random() < 0.3 else rng.normal(size=(rows, width))
    )
    if method == "multilabel":
        evidence = features @ rng.normal(size=(width, classes)) / np.sqrt(width)
        evidence += rng.choice([0.01, 1]) * rng.logistic(size=evidence.shape)
        target = evidence > np.quantile(evidence, rng.choice([0.5, 0.95]), axis=0)
    if rng.random() < 0.4:  # collinear
        features = features @ (rng.normal(size=(width, width)) * np.logspace(0, -3, width)[:, None])
    if rng.random() < 0.2:  # mostly zeros
        features *= rng.random(features.shape) < 0.1
    if rng.random() < 0.5:  # badly scaled
        features *= 10 ** rng.uniform(-4, 4, width)
    if rng.random() < 0.5:  # shifted, constant and repeated columns
        features = np.column_stack([features[:, :1] + 1e4, features[:, 1:], np.full(rows, 7.0), features[:, -1]])
    weight = rng.lognormal(0, 1.5, rows) if rng.random() < 0.4 else np.ones(rows)
    l2, bias = 10 ** rng.uniform(-9, 3) if seed % 3 else 10 ** rng.uniform(-9, -4), rng.random() < 0.9
    return Problem(method, features.astype(np.float32), target, classes, l2, weight, bool(bias))


OUTLIER_KINDS = ("cells", "cauchy", "lognormal", "rows")


def outlier_problem(seed, rows=3000, width=12):
    """A seeded problem with heavy tails, or with a few extreme cells or rows."""
    rng = np.random.default_rng(seed)
    method, kind = list(mh.METHODS)[seed % 4], OUTLIER_KINDS[seed // 4 % 4]
    classes = int(rng.choice([2, 3, 6, 10]))
    target = rng.permutation(rows) % classes
    signal = (rng.normal(size=(classes, width)) * rng.choice([1, 3]) / np.sqrt(width))[target]
    features = signal + (rng.standard_cauchy if kind == "cauchy" else rng.standard_normal)((rows, width))
    if method == "multilabel":
        target = rng.logistic(size=(rows, classes)) + signal @ rng.normal(size=(width, classes)) > 1
    if kind == "lognormal":
        features = np.exp(2.5 * features).round()
    if kind == "rows":
        features[rng.integers(rows, size=rng.choice([1, 5]))] *= 1000
    if kind in ("cells", "rows"):
        features[rng.integers(rows, size=4), rng.integers(width, size=4)] = rng.choice([99_999, -9_999, 1e9], 4)
    return Problem(method, features.astype(np.float32), target, classes, 10 ** rng.uniform(-6, -2), np.ones(rows))
