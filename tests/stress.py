"""Random small problems for every fit, each judged without the library's help.

    python tests/stress.py [--programs 88] [--each 25] [--seed 0] [--variant cox]

A program is a choice of what needs compiling: the fit, its options and the precision. Each
then meets `--each` problems, which differ in data, gamma, units, origins and weights. The exit
status is 1 if any fit is converged and certified but wrong.
"""

import argparse
import collections
import dataclasses
import sys
import warnings
from functools import partial
from typing import NamedTuple

import continuous_reference
import cvxpy as cp
import jax
import mkl_reference
import numpy as np
import scipy.sparse
import sparse_reference
import survival_reference
import task_reference
from constraint_cases import make_cases
from mkl_hard_cases import KINDS, hard_problem
from mkl_reference import CLASSIFIERS, LOSSES, MORE_LOSSES, M, suited
from scipy.optimize import minimize_scalar

import ltk_jax as ltk

EVERY_LOSS = LOSSES | MORE_LOSSES
# These are fitted as `Smooth` losses, known only by their values, and judged as themselves.
BY_VALUE = {
    name: ltk.losses.Smooth(EVERY_LOSS[name].__call__)
    for name in ("square", "huber", "logistic", "squared_hinge", "poisson")
}
COX = ltk.losses.Cox()
TOL = {np.float64: 1e-6, np.float32: 1e-3}


class Setting(NamedTuple):
    """What every program chooses. `index` picks among the choices that are the fit's own."""

    index: int
    loss: str
    fit_intercept: bool
    dtype: type
    covariates: bool = False
    variant: str = "plain"

    def choose(self, options):
        return list(options)[self.index % len(options)]


class Draw:
    """One problem. The judge sees plain numbers; the fit sees them in other units and origins.

    Its features are times `unit` and its y times `y_unit`. Either may have an offset, a column may
    be constant but for rounding, and rows of no weight may hold a fill value.
    """

    def __init__(self, setting, rng):
        self.dtype, self.seed = setting.dtype, int(rng.integers(2**31))
        self.rng, self.loss = rng, EVERY_LOSS[setting.loss]
        self.has_covariates = setting.covariates
        self.gamma = self.rounded(10 ** rng.uniform(-4, 3))
        self.options = {"loss": self.loss, "fit_intercept": setting.fit_intercept}
        reach = 45 if self.dtype == np.float32 else 300
        extreme = rng.choice(["features", "y", "neither"])
        spread = reach if extreme == "features" else 9
        self.unit = 2.0 ** rng.integers(-spread, spread)
        self.fitted_loss, self.least = None, 0
        if setting.variant in ("cox", "smooth"):
            self.fitted_loss = BY_VALUE.get(setting.loss) if setting.variant == "smooth" else COX
        regresses = self.loss.of_residual and self.fitted_loss is None
        self.y_unit = 2.0 ** (rng.integers(-reach, reach) * (regresses and extreme == "y"))
        sizes = [0, 2000, 2**18, 1e6 if self.dtype == np.float32 else 1.7e9]
        self.offset, y_offset = rng.choice(sizes, 2) * setting.fit_intercept
        self.y_offset, self.fill = y_offset * regresses, rng.choice([0, -999, 1e20])

    def rounded(self, array):
        return np.asarray(array, self.dtype).astype(float)

    def weights(self, m):
        weight = self.rng.uniform(0.2, 3, m) * (self.rng.random(m) > 0.1)
        return self.rounded(weight if self.seed % 2 else [1] * m)

    def filled(self, array, absent):
        return np.where(absent & (self.fill != 0), self.fill, array).astype(self.dtype)

    def table(self, X, weight, offset=None):
        """X for the judge, and for the fit."""
        if self.seed % 3 == 0:
            shares = self.rng.dirichlet(np.ones(7), len(X)).astype(self.dtype)
            X = np.column_stack([X[:, :-1], shares.sum(axis=1)])
        offset = self.offset if offset is None else offset
        moved = self.rounded(X + offset)
        return moved - offset, self.filled(self.unit * moved, (weight == 0)[:, None])

    def stack(self, grams, weight):
        grams, absent = self.rounded(grams), weight == 0
        return grams, self.filled(self.unit**2 * grams, absent[:, None] | absent)

    def covariates(self, weight, offset):
        """Z for the judge, and for the fit. Its last column may follow from the others."""
        Z = np.round(8 * self.rng.normal(size=(len(weight), 3))) / 8
        Z[:, 2] = [Z[:, 2], Z[:, 0] - 2 * Z[:, 1], Z[:, 2] > 0.5][self.seed % 3]
        self.covariate_units = 2.0 ** self.rng.integers(-20, 20, 3)
        return Z, self.filled(self.covariate_units * (Z + offset), (weight == 0)[:, None])

    def targets(self, y, weight, priced=False, may_shift=False):
        """y and the options for the judge; then y, gamma and the options for the fit."""
        if self.loss.log_link:
            y = suited(self.loss, 2 * (y - np.median(y))) * self.rng.choice([0.125, 1, 8])
        moved, unit, loss = self.rounded(y + self.y_offset), self.y_unit, self.loss
        self.factor = unit ** (loss.degree or 0)
        gamma = self.gamma * self.factor * (self.unit / unit) ** (1 if priced else 2)
        options = self.options | {"sample_weight": weight}
        given = options | {"loss": loss.in_units_of(1 / unit)}
        given["loss"] = self.fitted_loss or given["loss"]
        if self.has_covariates:
            both = self.covariates(weight, min(self.offset, 2**18) * may_shift)
            options["covariates"], given["covariates"] = both
        if self.fitted_loss is COX:
            y = survival_reference.survival_times(y, self.rng, self.rng.choice([0, 0.3, 0.8]))
            y[weight.argmax(), 1], options["loss"] = 1, COX
            self.least = survival_reference.least_value(y, weight)
            return y, options, self.filled(y, (weight == 0)[:, None]), gamma, given
        return moved - self.y_offset, options, self.filled(unit * moved, weight == 0), gamma, given

    def against(self, result, optimum):
        """The relative distance to CVXPY's optimum, whose error below `least` is absolute."""
        objective, least = (
            float(result.objective) / self.factor,
            1 if self.loss.log_link or self.fitted_loss is COX else 1e-3,
        )

        def distance():
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                found = abs(objective - optimum()) / max(objective - self.least, least)
            if found > TOL[self.dtype] and any("inaccurate" in str(x.message) for x in caught):
                raise cp.SolverError("CVXPY disagrees, but doubts its own answer.")
            return found

        return distance

    def true_gap(self, result, grams, y, **options):
        """That of the result's own arrays, with the intercept free within its rounding."""
        unit = self.y_unit / self.unit**2
        plain = {
            name: np.asarray(getattr(result, name), float) / unit for name in ("coef", "dual_coef")
        }
        if self.has_covariates:
            plain["covariate_coef"] = (
                np.asarray(result.covariate_coef, float) * self.covariate_units / self.y_unit
            )
        intercept = float(result.intercept) / self.y_unit - self.y_offset

        def gap(step):
            moved = intercept + step * np.finfo(self.dtype).eps * self.y_offset
            moved = dataclasses.replace(result, **plain, intercept=moved)
            eps = np.finfo(self.dtype).eps
            return mkl_reference.recomputed_gap(moved, grams, y, self.gamma, eps=eps, **options)

        if not self.y_offset:
            return gap(0)
        return min(gap(0), minimize_scalar(gap, bracket=(-1, 1), method="golden", tol=1e-12).fun)


def stored(setting, draw):
    p, n = setting.choose([(1, 5), (1, 30), (1.5, 5), (np.inf, 5), (8, 30)])
    grams, y, weight = hard_problem(draw.rng.choice(KINDS), draw.loss, draw.seed, n=n)
    draw.gamma, weight = draw.rounded(draw.gamma ** draw.rng.choice([1, 2])), draw.rounded(weight)
    grams, given = draw.stack(grams, weight)
    y, options, *arguments, more = draw.targets(y, weight)
    result = ltk.fit_mkl(given, *arguments, p=p, **more)
    if draw.fitted_loss is COX:
        optimum = partial(survival_reference.kernel_optimum, None, p, grams, y, draw.gamma)
        return result, draw.against(result, partial(optimum, **options))
    return result, partial(draw.true_gap, result, grams, y, p=p, **options)


def operators(setting, draw):
    X, y = continuous_reference.problem(draw.seed, M)
    y = np.sign(y) if isinstance(draw.loss, CLASSIFIERS) else y
    weight, draw.unit = draw.weights(M), 1
    X, given = draw.table(X, np.ones(M), offset=draw.rng.choice([0, 2000]))
    kind, views = ltk.kernels.Gaussian([0.25, 2]), {"views": "columns"}
    if setting.choose(["tiled", "low-rank"]) == "tiled":
        kernels = ltk.operators.tiled(ltk.kernels.make_bank(given, kind, **views))
        squares = (X.T[:, None, :, None] - X.T[:, None, None, :]) ** 2
        grams = np.exp(-np.array([0.25, 2])[:, None, None] * squares).reshape(-1, M, M)
    else:
        features = ltk.operators.make_feature_map(given, kind, 3, **views).kernels(given).features
        grams = np.asarray(features, float).mT @ np.asarray(features, float)
        kernels = ltk.operators.LowRankKernels(draw.filled(features, weight == 0))
    y, options, *arguments, more = draw.targets(y, weight)
    result = ltk.fit_mkl(kernels, *arguments, **more)
    return result, partial(draw.true_gap, result, grams, y, **options)


def constrained(setting, draw):
    cases = make_cases(8)
    case = cases[setting.choose(["wedge", "box", "dag", "line", "wedge3", "group_wedge", "cone"])]
    p = 1 if case.is_cone and setting.index % 2 else "structured"
    draw.y_unit = draw.y_unit if case.is_cone else 1
    draw.unit = draw.unit if case.is_cone else 1
    (grams, y), weight = mkl_reference.problem(draw.loss, draw.seed, n=8), draw.weights(M)
    grams, given = draw.stack(grams, weight)
    y, options, *arguments, more = draw.targets(y, weight, priced=p != 1, may_shift=True)
    fit = partial(ltk.fit_mkl, p=1) if p == 1 else ltk.fit_structured_mkl
    result = fit(given, *arguments, constraint=case.constraint, **more)
    judge = mkl_reference.constrained_optimum
    judge = survival_reference.kernel_optimum if draw.fitted_loss is COX else judge
    optimum = partial(judge, case, p, grams, y, draw.gamma, **options)
    return result, draw.against(result, optimum)


def sparse(setting, draw):
    names = ["orthant", "tree", "box", "group_lasso", "wedge2", "image", "wedge", "composite_wedge"]
    cases = [*(sparse_reference.CASES[name] for name in names), sparse_reference.overlapping()]
    case, extras = setting.choose(cases), np.random.default_rng(setting.index).random(3) < 0.5
    squared = case.is_cone and setting.index % 4 == 0
    draw.y_unit = draw.y_unit if case.is_cone else 1
    draw.unit = draw.unit if case.is_cone else 1
    correlation = draw.rng.choice([0, 0.5, 0.99])
    X, y = sparse_reference.problem(
        draw.loss, draw.seed, 9 + 6 * setting.covariates, correlation=correlation
    )
    if extras[0]:  # The same number of gaps each time, and an offset only in a column with none.
        X.ravel()[
            np.flatnonzero(np.arange(X.size) % 12 % 5 != np.arange(X.size) // 12 % 5)[::2]
        ] = 0
    offset = draw.offset * np.all(X, axis=0)
    X, given = draw.table(X, weight := draw.weights(len(y)), offset)
    y, options, *arguments, more = draw.targets(y, weight, priced=not squared, may_shift=True)
    if extras[1]:
        factors = draw.rounded(10 ** draw.rng.uniform(-1, 1, X.shape[1]))
        options["penalty_factors"] = more["penalty_factors"] = factors
    if extras[2]:
        options["ridge"] = draw.rounded(10 ** draw.rng.uniform(-4, 2))
        more["ridge"] = options["ridge"] * draw.factor * (draw.unit / draw.y_unit) ** 2
    is_new = setting.variant != "plain"
    if setting.variant == "positive" or (is_new and setting.index % 3 == 0):
        options["positive"] = more["positive"] = True
    given = scipy.sparse.csr_array(given) if extras[0] else given
    result = ltk.fit_sparse(given, *arguments, case.constraint, squared=squared, **more)

    def optimum():
        assert "positive" not in options or np.min(result.coef) >= 0
        return survival_reference.sparse_optimum(X, y, draw.gamma, case, squared, **options)

    return result, draw.against(result, optimum)


def per_target(setting, draw):
    """The one target's gamma is the fit's own choice."""
    draw.loss = draw.options["loss"] = LOSSES["square"]
    grams, y, weight = hard_problem(draw.rng.choice(KINDS), draw.loss, draw.seed, n=5)
    grams, given = draw.stack(grams, weight := draw.rounded(weight))
    y, options, given_y, _, more = draw.targets(y, weight)
    del more["loss"]
    result = ltk.fit_mkl_per_target(given, given_y[:, None], **more)
    draw.gamma = float(result.gamma[0]) / draw.unit**2
    alone = jax.tree.map(lambda x: np.asarray(x).squeeze(), result)
    gram = np.tensordot(np.asarray(alone.weights, np.longdouble), grams, 1)[None]
    return alone, partial(
        draw.true_gap, dataclasses.replace(alone, weights=np.ones(1)), gram, y, **options
    )


def tasks(setting, draw):
    draw.has_covariates = False
    model = task_reference.MODELS[setting.choose(task_reference.MODELS)]
    X, y, task = task_reference.problem(draw.loss, draw.seed, rank=draw.rng.integers(1, 4))
    X, given = draw.table(X, weight := draw.weights(len(y)))
    y, options, given_y, gamma, more = draw.targets(y, weight)
    result = model.fit(given, given_y, task, gamma, **more)
    optimum = partial(task_reference.optimum, X, y, task, draw.gamma, model.penalty, **options)
    return result, draw.against(result, optimum)


def continuous(setting, draw):
    X, y = continuous_reference.problem(draw.seed, M)
    y, weight = np.sign(y) if isinstance(draw.loss, CLASSIFIERS) else y, draw.weights(M)
    (X, given), unit = draw.table(X, weight, offset=draw.rng.choice([0, 2000])), draw.unit
    family, draw.unit = ltk.kernels.GaussianFamily(0.01 / unit**2, 30 / unit**2, (0, 1, 1)), 1
    y, options, *arguments, more = draw.targets(y, weight)
    result = ltk.fit_continuous(family, given, *arguments, **more)

    def gap():
        apart, c = continuous_reference.distances(X), np.asarray(result.dual_coef, float)
        grams = continuous_reference.grams(apart, np.asarray(result.params, float) * unit**2)
        top = continuous_reference.highest_form(apart, c / draw.y_unit, 0.01, 30)
        return draw.true_gap(result, grams, y, highest_form=top, **options)

    return result, gap


FITS = (
    stored,
    sparse,
    tasks,
    constrained,
    operators,
    stored,
    sparse,
    tasks,
    continuous,
    sparse,
    per_target,
)
PROGRAMS = (
    *((fit, "plain") for fit in FITS),
    *((sparse, variant) for variant in ("positive", "cox", "smooth", "positive")),
    *((fit, variant) for fit in (stored, constrained) for variant in ("cox", "smooth")),
)


def run(programs, each, seed, variant=()):
    """Counts of each outcome by fit and precision, and a line for each problem worth a look."""
    rng, tallies, notes = np.random.default_rng(seed), collections.defaultdict(list), []
    turns = collections.Counter()
    chosen = [x for x in PROGRAMS if not variant or x[1] in variant]
    for number in range(programs):
        (rounds, place), losses = divmod(number, len(chosen)), EVERY_LOSS
        (fit, kind), dtype = chosen[place], np.float32 if (rounds + place) % 2 else np.float64
        losses = {"smooth": BY_VALUE, "cox": ["square"]}.get(kind, losses)
        loss, (intercept, covariates) = str(rng.choice(list(losses))), rng.random(2) < 0.5
        setting = Setting(seed + turns[fit], loss, bool(intercept), dtype, bool(covariates), kind)
        turns[fit] += 1
        for turn in range(each):
            draw = Draw(setting, np.random.default_rng([seed, number, turn]))
            result, error = fit(setting, draw)
            outcome = "uncertified" if result.converged else "unconverged"
            outcome = "separated" if result.status == ltk.Status.SEPARATED else outcome
            if result.converged and result.certified:
                try:
                    # The judge is allowed a tenth of the tolerance for its own error.
                    outcome = "right" if abs(error()) <= 1.1 * TOL[dtype] else "wrong"
                except cp.SolverError:
                    outcome = "unjudged"
                except AssertionError:  # The result's arrays are not feasible.
                    outcome = "wrong"
            tallies[f"{fit.__name__}, {kind}, {dtype.__name__}"].append(outcome)
            if outcome != "right":
                status = ltk.Status(int(result.status)).name
                facts = f"gamma {draw.gamma:.0e}, {status}, gap {float(result.gap):.0e}"
                notes.append(f"{outcome}: {number}.{turn} {fit.__name__} {setting}, {facts}")
        jax.clear_caches()
    return {name: collections.Counter(found) for name, found in sorted(tallies.items())}, notes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("programs", 88), ("each", 25), ("seed", 0)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--variant", nargs="*", choices=sorted({kind for _, kind in PROGRAMS}))
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore")
    counts, notes = run(**vars(parser.parse_args()))
    total = sum(counts.values(), collections.Counter())
    print(*notes, *(f"{name}: {dict(x)}" for name, x in counts.items()), dict(total), sep="\n")
    sys.exit(total["wrong"] > 0)


if __name__ == "__main__":
    main()
