"""`fit_mkl_per_target`: its arguments, and the certificate of each target's fit."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ltk_jax._base.arrays import divide, nan_if, power_of_two
from ltk_jax._base.compiling import compiled, product
from ltk_jax._base.inputs import Faults, as_float, cast, is_traced, not_finite, raise_first
from ltk_jax._duality import bound
from ltk_jax._duality.arguments import gamma_faults, stopping_faults, stopping_rule
from ltk_jax._duality.result import deliver
from ltk_jax._duality.risk import Risk
from ltk_jax._duality.units import Standard, standard_form
from ltk_jax._mkl.arguments import as_kernels
from ltk_jax._mkl.per_target import search
from ltk_jax._mkl.per_target.candidates import default_candidates
from ltk_jax._mkl.per_target.problem import Mixtures
from ltk_jax._mkl.per_target.results import PerTargetResult
from ltk_jax._numerics.implicit import known_value
from ltk_jax.losses import Square
from ltk_jax.operators._psd import ASYMMETRIC, INDEFINITE, is_asymmetric, psd_tolerance

N_GAMMAS = 64
_BAD_CANDIDATES = "candidates must be finite and zero or more, with a positive entry in each row."


class Scored(NamedTuple):
    """A result, with the search's record. `log_evidence` lacks a constant for each target."""

    result: PerTargetResult
    candidate: jax.Array
    place: jax.Array
    log_evidence: jax.Array
    slack: jax.Array


def fit_mkl_per_target(
    grams: Any,
    y: Any,
    *,
    gammas: Any = None,
    candidates: Any = None,
    sample_weight: Any = None,
    fit_intercept: bool = False,
    covariates: Any = None,
    tol: Any = None,
) -> PerTargetResult:
    """Give each target its own kernel weights and gamma, and fit kernel ridge regression at them.

    Each target takes the candidate and gamma of the highest marginal likelihood. That choice is a
    search. What is certified is the minimum of sum_i w_i (y_i - f_i - b)^2 + gamma ||f||^2 on the
    chosen kernel, and derivatives hold the choice fixed. A candidate costs one eigendecomposition,
    whatever the number of targets. On a mesh, each device takes a share of the targets.

    Args:
        grams: The kernels, (n, m, m). Their dtype is the computation's.
        y: The targets, (m, k).
        gammas: A number, or the values to choose among, (g,). By default 64 that run from a nearly
            constant model to one that nearly interpolates.
        candidates: The mixtures to choose among, (C, n): each kernel's share of the variance in
            feature space. By default fewer than 7 n, spread over the simplex.
        sample_weight, fit_intercept, covariates, tol: As in `fit_mkl`.

    >>> import numpy as np
    >>> import ltk_jax as ltk
    >>> views = np.random.default_rng(0).normal(size=(2, 40, 3))
    >>> y = np.stack([views[1].sum(axis=1), views[0].sum(axis=1)], axis=1)
    >>> ltk.fit_mkl_per_target(views @ views.mT, y).weights.round(4).tolist()
    [[0.0, 1.0], [1.0, 0.0]]
    """
    options = gammas, candidates, sample_weight, fit_intercept, covariates, tol
    result = scored_fit(grams, y, *options).result
    if not is_traced(result):
        worst = np.argmax(np.asarray(result.gap))
        status, gap = (np.asarray(x)[worst] for x in (result.status, result.gap))
        deliver(dataclasses.replace(result, status=status, gap=gap), Faults())
    return result


def scored_fit(
    grams: Any,
    y: Any,
    gammas: Any,
    candidates: Any,
    sample_weight: Any,
    fit_intercept: bool,
    covariates: Any,
    tol: Any,
) -> Scored:
    grams = as_float(grams, "grams")
    (n, m), dtype = as_kernels(grams).shape, grams.dtype
    given = Square(), sample_weight, fit_intercept
    standard, outputs = standard_form(y, m, dtype, 1, *given, covariates=covariates)
    if not outputs:
        raise ValueError(f"y must have shape ({m}, k). For one target, pass y[:, None].")
    candidates = cast(
        default_candidates(n) if candidates is None else candidates, "candidates", dtype
    )
    if candidates.ndim != 2 or candidates.shape[1] != n or not candidates.size:
        raise ValueError(f"candidates must have shape (C, {n}), not {candidates.shape}.")
    if gammas is not None:
        gammas = cast(gammas, "gammas", dtype)
        if gammas.ndim > 1 or not gammas.size:
            raise ValueError(
                f"gammas must be a number or a flat list, not of shape {gammas.shape}."
            )
    scored, faults = _fit(grams, standard, candidates, gammas, stopping_rule(tol, 1, dtype))
    raise_first(faults)
    return scored


def _mixtures(
    grams: jax.Array, rows: Risk, candidates: jax.Array, gammas: jax.Array | None
) -> tuple[Mixtures, jax.Array, jax.Array, jax.Array]:
    """Each candidate at unit variance; its weights' sum; its trace; and its gammas, (C, g)."""
    sizes, variances = Mixtures(grams, rows, candidates).sizes()
    weights = divide(candidates, variances)
    # A kernel of no variance fits nothing, so any weight will do.
    weights = jnp.where(
        jnp.any(weights > 0, axis=1, keepdims=True),
        weights,
        candidates / power_of_two(jnp.max(sizes)),
    )
    totals, total_weight = jnp.sum(weights, axis=1), jnp.sum(rows.weight)
    diagonals = weights @ sizes
    if gammas is None:
        # Below this share of the diagonal, rounding would leave no certificate.
        share = 10 * jnp.finfo(grams.dtype).eps ** 0.5 / jnp.sum(rows.weight > 0, dtype=grams.dtype)
        lowest = share * jnp.maximum(diagonals, 1)[:, None]
        powers = np.linspace(0, 1, N_GAMMAS, dtype=grams.dtype)
        gammas = total_weight * lowest**powers * 100 ** (1 - powers)
    else:
        gammas = jnp.outer(totals, gammas)
    return Mixtures(grams, rows, weights), totals, diagonals * total_weight, gammas


def _certify(
    mixtures: Mixtures, y: jax.Array, coef: jax.Array, weights: jax.Array, gamma: jax.Array
) -> tuple[jax.Array, ...]:
    """c, the intercept, the objective, its bound, the null loss, and the parts' variances."""
    rows = mixtures.rows

    def each_target(method: Any, *columns: jax.Array) -> jax.Array:
        def of_one(y: jax.Array, *own: jax.Array) -> jax.Array:
            return method(dataclasses.replace(rows, y=y[:, None]), *(x[..., None] for x in own))

        return jax.vmap(of_one, -1, -1)(y, *columns)

    def add(fitted: jax.Array, kernel: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        part = kernel[1] * product(mixtures.counted(kernel[0]), coef)
        return fitted + part, jnp.sum(mixtures.whiten(part) ** 2, axis=0)

    coef = each_target(Risk.feasible, 2 * gamma * coef)[:, 0] / (2 * gamma)
    fitted, variances = lax.scan(add, jnp.zeros_like(y), (mixtures.grams, weights.T))
    intercept, form = rows.regressed(y - fitted), jnp.sum(coef * fitted, axis=0)
    objective = each_target(Risk.value, fitted + rows.unpenalised(intercept)) + gamma * form
    diagonals = jnp.where(rows.weight[:, 0] > 0, jnp.diagonal(mixtures.grams, 0, 1, 2), 0)
    rounding = jax.vmap(bound.form_rounding)(coef.T[..., None], weights @ diagonals)
    support = gamma * (form + lax.stop_gradient(rounding))
    lower = each_target(bound.lower_bound, 2 * gamma * coef, support)[0]
    return coef, intercept, objective, lower, each_target(Risk.null_value), variances.T


@compiled()
def _fit(
    grams: jax.Array,
    standard: Standard,
    candidates: jax.Array,
    gammas: jax.Array | None,
    stopping: tuple[jax.Array, jax.Array],
) -> tuple[Scored, Faults]:
    risk, units, inputs = standard.risk, standard.units, (grams, standard, candidates, gammas)
    bad = standard.faults | stopping_faults(*stopping)
    bad["grams contains NaN or infinity."] = not_finite(grams)
    bad[_BAD_CANDIDATES] = (
        not_finite(candidates) | jnp.any(candidates < 0) | ~jnp.all(jnp.any(candidates > 0, axis=1))
    )
    if gammas is not None:
        bad |= {message: jnp.any(x) for message, x in gamma_faults(gammas).items()}
        gammas = gammas.ravel() * standard.gamma
    rows = dataclasses.replace(risk, y=risk.y[:, :1])
    mixtures, totals, traces, gammas = _mixtures(grams, rows, candidates, gammas)
    size = power_of_two(jnp.max(jnp.where(risk.weight > 0, jnp.abs(risk.y), 0), axis=0))
    white = mixtures.whiten(y := risk.y / size)
    choice, spectra = search.search(*lax.stop_gradient((mixtures, gammas, white)))

    candidate, total = choice.candidate, totals[choice.candidate]
    weights, gamma = mixtures.weights[candidate], gammas[candidate, choice.place]
    u = known_value(search.solution, choice.solution, (mixtures, candidate, gamma, white))
    coef, intercept, objective, lower, null_loss, variances = _certify(
        mixtures, y, mixtures.roots * u, weights, gamma
    )
    not_psd = Faults(
        {
            f"grams {ASYMMETRIC}": is_asymmetric(mixtures.counted(grams)),
            f"grams {INDEFINITE}": jnp.any(spectra.least < -psd_tolerance(y.dtype) * traces),
        }
    )
    refusal = bound.refusal_of(bad, not_psd=not_psd)
    gap = lax.stop_gradient(bound.relative_gap(objective, lower, null_loss))
    units = dataclasses.replace(units, y=units.y * size, slope=units.slope * size)
    fields = units.fields(y.shape[1:], intercept, coef * total, objective, lower)
    weights, whole = weights / total[:, None], jnp.sum(variances, axis=1, keepdims=True)
    result = PerTargetResult(
        **fields,
        **bound.verdict(gap, stopping[0], bound.Status.STALLED, refusal),
        coef=fields["dual_coef"],
        n_iter=jnp.int32(len(candidates)),
        weights=weights,
        gamma=gamma / total / standard.gamma,
        shares=jnp.where(whole > 0, divide(variances, whole), weights),
    )
    result = nan_if(refusal != bound.Status.CONVERGED, result, inputs)
    return Scored(result, *choice[:3], spectra.slack), bad | not_psd
