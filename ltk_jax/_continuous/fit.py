"""The fit of a mixture over a whole family of kernels."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ltk_jax._base.compiling import compiled, is_eager
from ltk_jax._base.inputs import Faults, any_fault, as_count, cast, raise_first, screened
from ltk_jax._base.pytrees import select
from ltk_jax._continuous import checks
from ltk_jax._continuous.arguments import ContinuousArguments, continuous_arguments
from ltk_jax._continuous.derivatives import differentiable
from ltk_jax._continuous.mixture import Mixture
from ltk_jax._continuous.problem import Domain, make_domain
from ltk_jax._continuous.results import ContinuousResult
from ltk_jax._continuous.rounds import Rounds
from ltk_jax._duality.arguments import stopping_faults, stopping_rule
from ltk_jax._duality.bound import Status, refusal_of, relative_gap, verdict
from ltk_jax._duality.result import blank_if_refused, deliver
from ltk_jax._duality.units import EarlierIntercept, Standard
from ltk_jax.kernels._families import FiniteFamily, KernelFamily, RateFamily
from ltk_jax.losses import Loss, Square
from ltk_jax.operators._psd import is_psd

# An earlier result's params, weights, dual coefficients and intercept.
_Warm = tuple[jax.Array, jax.Array, jax.Array, EarlierIntercept]
_MOST_KERNELS = 1024  # the Hessian over their omegas is dense


def fit_continuous(
    family: KernelFamily,
    X: Any,
    y: Any,
    gamma: Any,
    *,
    key: Any = None,
    n_starts: int = 8,
    max_kernels: int | None = None,
    line_search: bool = False,
    loss: Loss = Square(),
    sample_weight: Any = None,
    fit_intercept: bool = False,
    covariates: Any = None,
    tol: Any = None,
    max_iter: int = 50,
    init: ContinuousResult | None = None,
) -> ContinuousResult:
    """Minimise E(K) over every mixture K = sum_j lambda_j G(omega_j) of a family's kernels.

    The result is `certified` over the whole family for one or two Gaussian or Laplacian rates, and
    for a finite family, as long as rounding allows. Otherwise its gap is measured against the best
    kernel that the search found. docs/continuous.md has the method and its limits.

    Args:
        family: One of the families in `ltk_jax.kernels`.
        X: The training rows, (m, d). Their dtype is the computation's.
        key, n_starts: As in `search_kernel`. A family that can be certified needs neither.
        max_kernels: The most kernels to hold, up to 1,024. By default 16 for one or two rates, up
            to 64 for a finite family, and otherwise 32. A line search gets one for each round.
        line_search: Whether to take the plain step instead: the best mix of the current kernel
            and one new one, with nothing refitted or moved. It is much slower.
        max_iter: The most rounds. Like the three options above, it is static under `jit`.
        init: An earlier result on as many rows, to start from. Its omegas are moved into the box.
        y, gamma, loss, sample_weight, fit_intercept, covariates, tol: As in `fit_mkl`.

    Raises:
        ValueError: For wrong shapes, and in an eager call for bad values. Under a trace, bad
            values give a `status` instead.

    >>> import ltk_jax as ltk
    >>> family = ltk.kernels.GaussianFamily(0.1, 10)
    >>> result = ltk.fit_continuous(family, [[0], [1], [2]], [1, 2, 1], gamma=1e-4)
    >>> bool(result.certified and result.converged), result.params.shape
    (True, (16, 1))
    >>> result.predict([[1]]).round(2).tolist()
    [2.0]
    """
    given = continuous_arguments(
        family, X, y, gamma, loss, sample_weight, fit_intercept, covariates
    )
    family, max_iter = given.family, as_count(max_iter, "max_iter", 0, checks.MOST_COUNT)
    tol, limit = stopping_rule(tol, max_iter, given.X.dtype)
    size = family._size
    if max_kernels is None:
        max_kernels = 16 if isinstance(family, RateFamily) and size <= 2 else 32
        if isinstance(family, FiniteFamily):
            max_kernels = min(len(family.params), 64)
        if line_search:
            max_kernels = min(max_iter + 1, _MOST_KERNELS)
    result, faults, warnings = _checked_fit(
        given,
        tol,
        screened(stopping_faults(tol, limit)),
        checks.as_key(key),
        _warm_start(init, given),
        n_starts=as_count(n_starts, "n_starts", 1, checks.MOST_COUNT),
        slots=as_count(max_kernels, "max_kernels", 1, _MOST_KERNELS),
        line_search=bool(line_search),
        max_iter=max_iter,
        eager=is_eager(),
    )
    raise_first(faults)
    checks.warn_of(warnings)
    return deliver(result, faults)


def _warm_start(init: Any, given: ContinuousArguments) -> _Warm | None:
    if init is None:
        return None
    size, shape = given.family._size, (len(given.X), *given.outputs)
    if not isinstance(init, ContinuousResult) or (
        (init.params.shape[1:], init.dual_coef.shape) != ((size,), shape)
    ):
        raise ValueError(
            f"init must be a result of fit_continuous with {size} parameter(s) and a dual_coef of "
            f"shape {shape}. Leave it as None to start afresh."
        )
    parts = init.params, init.weights, init.dual_coef
    params, weights, coef = (cast(x, "init", given.X.dtype) for x in parts)
    return params, weights, coef, given.standard.units.earlier_intercept(init, given.outputs)


def _filling(slots: int, positions: jax.Array, weights: jax.Array) -> Mixture:
    """The mixture of the first kernels, with the remaining slots empty."""
    index = np.arange(slots)
    given = np.where(index < len(weights), index, 0)
    weights = weights[given] * (index == given)
    return Mixture(positions[given], weights / jnp.sum(weights), weights > 0)


def _start(
    domain: Domain, standard: Standard, slots: int, line_search: bool, warm: _Warm | None
) -> tuple[Mixture, jax.Array, jax.Array]:
    risk, units = standard.risk, standard.units
    positions = domain.chart.spread(1 if line_search else slots)
    mixture = _filling(slots, positions, jnp.ones_like(positions[:, 0]))
    cold = mixture, jnp.zeros_like(risk.y), risk.zero_intercept()
    if warm is None:
        return cold
    params, weights, coef, earlier = warm
    coef, intercept = coef.reshape(risk.y.shape) / units.coef, units.standard_intercept(earlier)
    start = _filling(slots, domain.chart.position(params), weights), coef, intercept
    return select(jnp.isfinite(sum(jnp.sum(part) for part in jax.tree.leaves(warm))), start, cold)


@compiled("n_starts", "slots", "line_search", "max_iter", "eager")
def _checked_fit(
    given: ContinuousArguments,
    tol: jax.Array,
    faults: Faults,
    key: jax.Array,
    warm: _Warm | None,
    n_starts: int,
    slots: int,
    line_search: bool,
    max_iter: int,
    eager: bool,
) -> tuple[ContinuousResult, Faults, Faults]:
    """An `eager` call needs no derivatives, and raises where a traced one needs NaN."""
    family, X, standard, units = given.family, given.rows(), given.standard, given.standard.units
    moving = make_domain(family, X), standard.risk, standard.gamma
    domain, risk, gamma, tol, warm = lax.stop_gradient((*moving, tol, warm))
    faults = (
        checks.family_faults(*lax.stop_gradient((family, X)), domain) | standard.faults | faults
    )

    key = jax.random.wrap_key_data(key, impl="threefry2x32")
    rounds = Rounds(domain, risk, gamma, tol, key, X.shape[1], n_starts, max_iter, line_search)
    state = rounds.run(*_start(domain, standard, slots, line_search, warm), any_fault(faults))
    best = state.best if eager else differentiable(*moving, state.best)

    mixture, indefinite = state.best.mixture, state.shortfall == Status.NOT_PSD
    if not isinstance(family, RateFamily):
        indefinite |= ~is_psd(mixture.kernels(domain, len(X)).combine(mixture.weights).matrix)
    not_psd = Faults({checks.NOT_PSD: indefinite})
    broken = state.shortfall == Status.BAD_INPUT
    faults[checks.NOT_FINITE] = faults.get(checks.NOT_FINITE, False) | broken

    order = jnp.argsort(-mixture.weights)
    params = moving[0].chart.params(best.mixture.positions)
    gap = relative_gap(state.best.objective, state.lower_bound, risk.null_value())
    bound = state.lower_bound + (best.objective - state.best.objective)
    fields = units.fields(given.outputs, best.intercept, best.coef, best.objective, bound)
    statuses = state.shortfall, refusal_of(faults, None, not_psd)
    result = ContinuousResult(
        **fields,
        **verdict(gap, tol, *statuses, state.certified, risk.is_separated(state.best.intercept)),
        coef=fields["dual_coef"],
        n_iter=state.n_iter,
        params=params[jnp.where(mixture.in_use[order], order, order[0])],
        weights=best.mixture.weights[order],
        objective_history=units.objective(state.history[:, 0]),
        gap_history=state.history[:, 1],
        family=family,
        X=X if given.origin is None else X + given.origin,
        columns=given.columns,
        _shifted=None if given.origin is None else (X, given.origin),
    )
    warnings = checks.range_warnings(lax.stop_gradient(family), domain)
    return result if eager else blank_if_refused(result, given), faults | not_psd, warnings
