"""Random small problems for every fit, each judged without the library's help.

    python tests/stress.py [--programs 50] [--each 40] [--seed 0]

A program is a choice of what needs compiling: the fit, loss, set, operator and precision. Each
then meets `--each` problems, which differ in data, gamma, units and sample weights. The exit status
is 1 if any fit is converged and certified but wrong.
"""

import argparse
import collections
import sys
import warnings
from functools import partial
from typing import NamedTuple

import continuous_reference
import cvxpy as cp
import jax
import mkl_reference
import numpy as np
import sparse_reference
import task_reference
from constraint_cases import make_cases
from mkl_hard_cases import KINDS, hard_problem
from mkl_reference import CLASSIFIERS, LOSSES, M

import ltk_jax as ltk

TOL = {np.float64: 1e-6, np.float32: 1e-3}


class Setting(NamedTuple):
    """What every program chooses. `index` picks among the choices that are the fit's own."""

    index: int
    loss: str
    fit_intercept: bool
    dtype: type

    def choose(self, options):
        return list(options)[self.index % len(options)]


class Draw:
    """One problem's numbers. The fit sees its inputs times `unit`; CVXPY sees them plain."""

    def __init__(self, setting, rng):
        self.dtype, self.seed = setting.dtype, int(rng.integers(2**31))
        self.rng, self.loss = rng, LOSSES[setting.loss]
        self.gamma, self.unit = 10 ** rng.uniform(-4, 3), 2.0 ** rng.integers(-20, 21)
        self.options = {"loss": self.loss, "fit_intercept": setting.fit_intercept}

    def weighted(self, m):
        weight = self.rng.uniform(0.2, 3, m) * (self.rng.random(m) > 0.1)
        return self.options | {"sample_weight": self.rounded(weight if self.seed % 2 else [1] * m)}

    def rounded(self, array):
        return np.asarray(array, self.dtype).astype(float)

    def cast(self, array):
        return np.asarray(array, self.dtype)


def against(result, optimum):
    """The relative distance to CVXPY's optimum, which below 1e-3 is only absolutely accurate."""
    return lambda: abs(float(result.objective) - optimum()) / max(float(result.objective), 1e-3)


def stored(setting, draw):
    p, n = setting.choose([(1, 5), (1, 30), (1.5, 5), (np.inf, 5), (8, 30)])
    grams, y, weight = hard_problem(draw.rng.choice(KINDS), draw.loss, draw.seed, n=n)
    grams, y, gamma = draw.rounded(grams), draw.rounded(y), draw.gamma ** draw.rng.choice([1, 2])
    options = draw.options | {"p": p, "sample_weight": draw.rounded(weight)}
    grams, gamma = draw.unit * grams, draw.rounded(draw.unit * gamma)
    result = ltk.fit_mkl(draw.cast(grams), y, gamma, **options)
    return result, partial(mkl_reference.recomputed_gap, result, grams, y, gamma, **options)


def operators(setting, draw):
    X, y = map(draw.rounded, continuous_reference.problem(draw.seed, M))
    y = np.sign(y) if isinstance(draw.loss, CLASSIFIERS) else y
    kind, views = ltk.kernels.Gaussian([0.25, 2]), {"views": "columns"}
    if setting.choose(["tiled", "low-rank"]) == "tiled":
        kernels = ltk.operators.tiled(ltk.kernels.make_bank(draw.cast(X), kind, **views))
        squares = (X.T[:, None, :, None] - X.T[:, None, None, :]) ** 2
        grams = np.exp(-np.array([0.25, 2])[:, None, None] * squares).reshape(-1, M, M)
    else:
        kernels = ltk.operators.make_feature_map(draw.cast(X), kind, 3, **views).kernels(X)
        grams = np.asarray(kernels.features, float).mT @ np.asarray(kernels.features, float)
    options, gamma = draw.weighted(M), draw.rounded(draw.gamma)
    result = ltk.fit_mkl(kernels, y, gamma, **options)
    return result, partial(mkl_reference.recomputed_gap, result, grams, y, gamma, **options)


def constrained(setting, draw):
    cases = make_cases(8)
    case = cases[setting.choose(["wedge", "box", "dag", "line", "wedge3", "group_wedge", "cone"])]
    p = 1 if case.is_cone and setting.index % 2 else "structured"
    grams, y = map(draw.rounded, mkl_reference.problem(draw.loss, draw.seed, n=8))
    options = draw.weighted(M)
    fit = partial(ltk.fit_mkl, p=1) if p == 1 else ltk.fit_structured_mkl
    result = fit(draw.cast(grams), y, draw.gamma, constraint=case.constraint, **options)
    optimum = partial(mkl_reference.constrained_optimum, case, p, grams, y, draw.gamma, **options)
    return result, against(result, optimum)


def sparse(setting, draw):
    names = ["orthant", "tree", "box", "group_lasso", "wedge2", "image", "wedge", "composite_wedge"]
    case = sparse_reference.CASES[setting.choose(names)]
    correlation = draw.rng.choice([0, 0.5, 0.99])
    X, y = map(
        draw.rounded, sparse_reference.problem(draw.loss, draw.seed, correlation=correlation)
    )
    options = draw.weighted(len(y)) | {"squared": case.is_cone and setting.index % 3 == 0}
    unit = draw.unit if case.is_cone else 1
    gamma = draw.gamma * unit ** (1 + options["squared"])
    result = ltk.fit_sparse(draw.cast(unit * X), y, gamma, case.constraint, **options)
    return result, against(
        result, lambda: sparse_reference.optimum(X, y, draw.gamma, case, **options)[0]
    )


def tasks(setting, draw):
    model = task_reference.MODELS[setting.choose(task_reference.MODELS)]
    X, y, task = task_reference.problem(draw.loss, draw.seed, rank=draw.rng.integers(1, 4))
    X, y, options = draw.rounded(X), draw.rounded(y), draw.weighted(len(y))
    result = model.fit(draw.cast(draw.unit * X), y, task, draw.gamma * draw.unit**2, **options)
    optimum = partial(task_reference.optimum, X, y, task, draw.gamma, model.penalty, **options)
    return result, against(result, optimum)


def continuous(setting, draw):
    X, y = map(draw.rounded, continuous_reference.problem(draw.seed, M))
    y = np.sign(y) if isinstance(draw.loss, CLASSIFIERS) else y
    options, gamma = draw.weighted(M), draw.rounded(draw.gamma)
    family = ltk.kernels.GaussianFamily(0.01 / draw.unit**2, 30 / draw.unit**2, (0, 1, 1))
    result = ltk.fit_continuous(family, draw.cast(draw.unit * X), y, gamma, **options)

    def gap():
        apart = continuous_reference.distances(draw.unit * X)
        grams = continuous_reference.grams(apart, result.params)
        top = continuous_reference.highest_form(apart, result.dual_coef, family.lower, family.upper)
        return mkl_reference.recomputed_gap(result, grams, y, gamma, highest_form=top, **options)

    return result, gap


FITS = stored, sparse, tasks, constrained, operators, stored, sparse, tasks, continuous


def run(programs, each, seed):
    """Counts of each outcome by fit and precision, and a line for each problem worth a look."""
    rng, tallies, notes = np.random.default_rng(seed), collections.defaultdict(list), []
    turns = collections.Counter()
    for number in range(programs):
        fit, dtype = FITS[number % len(FITS)], np.float32 if number % 4 == 3 else np.float64
        setting = Setting(
            seed + turns[fit], str(rng.choice(list(LOSSES))), rng.random() < 0.5, dtype
        )
        turns[fit] += 1
        for turn in range(each):
            draw = Draw(setting, np.random.default_rng([seed, number, turn]))
            result, error = fit(setting, draw)
            outcome = "uncertified" if result.converged else "unconverged"
            if result.converged and result.certified:
                try:
                    # The judge is allowed a tenth of the tolerance for its own error.
                    outcome = "right" if abs(error()) <= 1.1 * TOL[dtype] else "wrong"
                except cp.SolverError:
                    outcome = "unjudged"
            tallies[f"{fit.__name__}, {dtype.__name__}"].append(outcome)
            if outcome != "right":
                status = ltk.Status(int(result.status)).name
                facts = f"gamma {draw.gamma:.0e}, {status}, gap {float(result.gap):.0e}"
                notes.append(f"{outcome}: {number}.{turn} {fit.__name__} {setting}, {facts}")
        jax.clear_caches()
    return {name: collections.Counter(found) for name, found in sorted(tallies.items())}, notes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("programs", 50), ("each", 40), ("seed", 0)):
        parser.add_argument(f"--{name}", type=int, default=default)
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore")
    counts, notes = run(**vars(parser.parse_args()))
    total = sum(counts.values(), collections.Counter())
    print(*notes, *(f"{name}: {dict(x)}" for name, x in counts.items()), dict(total), sep="\n")
    sys.exit(total["wrong"] > 0)


if __name__ == "__main__":
    main()
