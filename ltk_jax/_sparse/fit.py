"""`fit_sparse`: a quick method where one suits, and else or after it an interior point."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ltk_jax._base.arrays import finite
from ltk_jax._base.compiling import compiled, is_eager
from ltk_jax._base.inputs import Faults, any_fault, cast_leaves, is_traced, screened
from ltk_jax._base.pytrees import select
from ltk_jax._duality.arguments import stopping_faults, stopping_rule
from ltk_jax._duality.result import better, blank_if_refused, deliver, lacks_digits
from ltk_jax._duality.units import EarlierIntercept, Units
from ltk_jax._mkl.problem import Model
from ltk_jax._sparse import interior, least_squares, proximal, quick
from ltk_jax._sparse.arguments import SparseArguments, sparse_arguments
from ltk_jax._sparse.derivatives import differentiable
from ltk_jax._sparse.problem import Attempt, Warm, require_dense
from ltk_jax._sparse.results import SparseResult, report
from ltk_jax.constraints import Constraint, Orthant
from ltk_jax.losses import Loss, Square


def fit_sparse(
    X: Any,
    y: Any,
    gamma: Any,
    constraint: Constraint = Orthant(),
    *,
    squared: bool = False,
    loss: Loss = Square(),
    sample_weight: Any = None,
    fit_intercept: bool = False,
    covariates: Any = None,
    penalty_factors: Any = None,
    ridge: Any = 0.0,
    positive: bool = False,
    tol: Any = None,
    max_iter: int = 200,
    init: SparseResult | None = None,
) -> SparseResult:
    """Minimise sum_i w_i L(y_i, x_i'beta + b) + gamma Omega(beta | Lambda), with exact zeros.

    The default is the Lasso, with scikit-learn's alpha = gamma / (2 m). `Groups(labels)` gives the
    Group Lasso.

    Args:
        X: The features, (m, d): an array, or a SciPy sparse matrix in any format. Their dtype is
            the computation's.
        y: The targets, (m,), or (m, k) for outputs that share the weights. For `Cox`, (m, 2).
        gamma: The penalty's strength, positive. See `max_gamma` for its useful range.
        constraint: Lambda, one of `ltk_jax.constraints`, with a coordinate for each column.
        squared: Whether the penalty is gamma Omega^2. That needs a cone, and the weights then sum
            to 1.
        loss: One of `ltk_jax.losses`.
        sample_weight: w, (m,), zero or more. By default all ones.
        fit_intercept: Whether to fit b, which is not penalised.
        covariates: Z, (m, q). The prediction gains Z a, and a is not penalised.
        penalty_factors: v, positive: one for each column, or for each group of a grouped set. The
            penalty is then Omega(v * beta), and `weights` are those of v * beta.
        ridge: Adds this times ||beta||^2, which gives the elastic net.
        positive: Whether to require beta >= 0. The intercept and a keep either sign.
        tol: The relative gap to reach: by default 1e-6 in float64 and 1e-3 in float32.
        max_iter: The most rounds of descent and Newton steps to take, together. With `positive`,
            `Cox` or `Smooth`, the Newton steps on each subproblem count as one.
        init: An earlier result of the same size, to start from.

    Raises:
        ValueError: For wrong shapes, and in an eager call for bad values. Under a trace, bad
            values give a `status` instead.

    >>> import numpy as np
    >>> import ltk_jax as ltk
    >>> result = ltk.fit_sparse(np.eye(3), [1, -7, 2], 5.0, ltk.constraints.Wedge())
    >>> result.coef.round(4).tolist(), result.weights.round(4).tolist()
    ([0.5, -3.5, 0.0], [2.5, 2.5, 0.0])
    """
    options = squared, loss, sample_weight, fit_intercept, covariates, penalty_factors, ridge
    given = sparse_arguments(X, y, gamma, constraint, *options, positive)
    return solve(given, tol, max_iter, init)


def solve(given: SparseArguments, tol: Any, max_iter: Any, init: Any) -> SparseResult:
    """`fit_sparse`, once its other arguments have been read."""
    stopping, eager = stopping_rule(tol, max_iter, given.dtype), is_eager()
    # With zeros for no start, a cold fit and the warm ones after it share a program.
    warm = _warm_start(init, given) if init is not None or eager else None
    faults = screened(stopping_faults(*stopping))
    methods, rough = _methods(given), None
    # Each is a program of its own, so a call that one settles never compiles the next.
    for first in quick.methods(given):
        done = np.int32(0) if rough is None else rough.n_iter
        rough, bad, state = _quickly(given, stopping, warm, done, first)
        is_over, is_full = np.asarray(state)
        if is_over:
            return deliver(rough, bad)
        warm = _warm_start(rough, given)
        if not (is_full or first.on_gram):  # Where the sweeps fail, proximal gradient would too.
            methods = methods[-1:] if given.standard.risk.is_square else methods
            break
    if rough is not None:
        stopping = stopping[0], stopping[1] - np.asarray(rough.n_iter)
    best: Any = None
    for method in methods:
        best, outcome = _attempt(given, stopping, faults, warm, best, method=method, eager=eager)
        if not is_traced(best.settled) and np.asarray(best.settled):
            break
    result, faults = outcome or _differentiable_result(given, stopping, faults, best)
    if eager and methods[-1] is not proximal.attempt and lacks_digits(result):
        stopping = stopping[0], stopping[1] - np.asarray(result.n_iter)
        method = interior.compensated_attempt
        later: Any = _attempt(given, stopping, faults, warm, None, method=method, eager=True)[1]
        result = _better(result, later[0])
    return deliver(result if rough is None else _better(rough, result), faults)


def _methods(given: SparseArguments) -> list[Callable[..., Attempt]]:
    last = least_squares.attempt if least_squares.suits(given) else interior.attempt
    if proximal.suits(given):
        return [proximal.attempt, last] if given.can_be_dense else [proximal.attempt]
    if given.is_one_block and not given.can_be_dense:
        require_dense(given.shape, "A fit with a kinked loss, or with no quick prox,")
    return [last]


def _better(earlier: SparseResult, later: SparseResult) -> SparseResult:
    """With the iterations of both."""
    n_iter = jax.device_put(np.asarray(earlier.n_iter) + np.asarray(later.n_iter))
    return better(earlier, dataclasses.replace(later, n_iter=n_iter))


class _Earlier(NamedTuple):
    """A result's beta, lambda and c; and its intercept, at the point `origin` among the rows."""

    coef: jax.Array
    weights: jax.Array
    dual_coef: jax.Array
    origin: jax.Array
    intercept: EarlierIntercept

    def in_units(self, given: SparseArguments, units: Units) -> Warm:
        coef, c = (x.reshape(len(x), -1) for x in (self.coef, self.dual_coef))
        level, weights = self.intercept.level, self.weights / units.weights
        if (centre := given.statistics().centre) is not None:
            level += (given.origin - self.origin + centre) @ coef
        intercept = units.standard_intercept(self.intercept._replace(level=level))
        if given.parts is not None:
            each = given.constraint._spread(weights, given.shape[1])
            coef = given.parts.split(coef, each[:, None])
        warm = coef / units.norm, Model(weights, c / units.coef, intercept)
        return finite(warm)


def _warm_start(init: Any, given: SparseArguments) -> _Earlier:
    (m, d), outputs, units = given.X.shape, given.outputs, given.standard.units
    shapes = {"coef": (d, *outputs), "weights": (given.constraint._n_weights(given.shape[1]),)}
    if init is None:
        fields = [np.zeros(shape) for shape in (*shapes.values(), (m, *outputs), d)]
        return _earlier(given, fields, units.earlier_intercept(None, outputs))
    if not isinstance(init, SparseResult) or any(
        np.shape(getattr(init, name)) != shape for name, shape in shapes.items()
    ):
        raise ValueError(
            f"init must be the result of a fit_sparse of the same size, with a coef of shape "
            f"{shapes['coef']} and weights of shape {shapes['weights']}. Leave it as None to start "
            "afresh."
        )
    c = init.dual_coef if len(init.dual_coef) == m else np.zeros((m, *outputs))
    origin, level = init._centred or (np.zeros(d), init._level)
    fields = [init.coef, init.weights, c, origin]
    return _earlier(given, fields, units.earlier_intercept(init, outputs, level))


def _earlier(given: SparseArguments, fields: list, intercept: EarlierIntercept) -> _Earlier:
    return cast_leaves(_Earlier._make([*fields, intercept]), "init", given.dtype)


@compiled("method")
def _quickly(
    given: SparseArguments, stopping: Any, init: Any, done: Any, method: quick.Method
) -> tuple[SparseResult, Faults, jax.Array]:
    """After `done` iterations. The flags say if nothing is left to do, and if room ran out."""
    (problem, units, bad, empty), (tol, max_iter) = (stated := given.problem()), stopping
    allowed = jnp.where(any_fault(bad | empty), 0, max_iter - done)
    ends, leg = (problem.start(init.in_units(given, units)),) * 2, jnp.full((1, 2), problem.gamma)
    found = method.follow(problem, (tol, allowed), leg, 1, ends, 1)
    best = jax.tree.map(lambda x: x[0], found.answers)
    flags = jnp.stack([(found.done > 0) | (best.n_iter >= allowed), found.is_full])
    best = best._replace(n_iter=done + best.n_iter)
    return *report(given, stated, best, stopping, Faults()), flags


@compiled("method", "eager")
def _attempt(
    given: SparseArguments,
    stopping: tuple[jax.Array, jax.Array],
    faults: Faults,
    init: _Earlier | None,
    earlier: Attempt | None,
    method: Callable[..., Attempt],
    eager: bool,
) -> tuple[Attempt, tuple[SparseResult, Faults] | None]:
    """The method's answer, or the `earlier` one if that is better; and if `eager`, its result."""
    given, (tol, max_iter), init, earlier = lax.stop_gradient((given, stopping, init, earlier))
    problem, units, bad, empty = stated = given.problem()
    allowed = jnp.where(any_fault(bad | faults | empty), 0, max_iter)
    warm = init and init.in_units(given, units)

    def improve(earlier: Attempt) -> Attempt:
        left, gap = jnp.where(earlier.settled, 0, allowed - earlier.n_iter), problem.gap
        later = method(problem, tol, left, warm)
        least = jnp.fmin(gap(later.solution), gap(earlier.solution))
        kept = select(later.settled | (gap(later.solution) == least), later, earlier)
        return kept._replace(n_iter=earlier.n_iter + later.n_iter, settled=jnp.asarray(True))

    if earlier is None:
        best = method(problem, tol, allowed, warm)
        best = best._replace(settled=best.settled | (best.n_iter >= allowed))
    else:  # Under vmap a condition runs both branches, but a loop only if some member needs it.
        best = lax.while_loop(lambda state: ~state.settled, improve, earlier)
    answer = best.answer(problem.gap(best.solution))
    return best, report(given, stated, answer, stopping, faults) if eager else None


@compiled()
def _differentiable_result(
    given: SparseArguments, stopping: tuple[jax.Array, jax.Array], faults: Faults, best: Attempt
) -> tuple[SparseResult, Faults]:
    stated = given.problem()
    moving = differentiable(stated[0], best).answer(stated[0].gap(best.solution))
    result, faults = report(given, stated, moving, stopping, faults)
    return blank_if_refused(result, given), faults
