"""Every fit solves its problem centred and at unit size, so that units and origins do not matter.

With y = origin + u y', weights v w', features x X' and a loss of degree d, the objective is v u^d
times that of a problem of the same form. All three units are powers of two, so nothing is rounded.
They are constants to JAX, since any fixed units give the same problem, and so the same derivatives.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ltk_jax._base.arrays import constant, namespace, power_of_two, shares_of
from ltk_jax._base.compiling import compiled, on_host_if_known
from ltk_jax._base.inputs import Faults, as_shifted, cast, cast_leaves, cast_scalar, not_finite
from ltk_jax._base.pytrees import pytree, static
from ltk_jax._duality.arguments import gamma_faults
from ltk_jax._duality.covariates import (
    BAD_COVARIATES,
    BasisChange,
    Covariates,
    as_covariates,
    orthonormal_basis,
    without_level,
)
from ltk_jax._duality.risk import Risk, make_risk, survival_targets
from ltk_jax._duality.smooth import cox_risk, smooth_risk
from ltk_jax.losses import Cox, Loss, _WithoutConjugate

# In a row of no weight, an entry this many times beyond all that count is taken for a fill value.
# Nearer ones stay, so that the derivative in that row's weight is its true influence.
FILL_RATIO = 64


class EarlierIntercept(NamedTuple):
    """Of an earlier result: Z a + b at a point `origin` among the covariates, and a.

    Both a and that point are None if this fit has no covariates, and zero unless they suit it.
    """

    level: jax.Array
    covariate_coef: jax.Array | None
    origin: jax.Array | None


@pytree
class Units:
    """From the standard problem back to the caller's. `priced` says that the penalty is Omega."""

    origin: jax.Array
    y: jax.Array
    slope: jax.Array  # of the summed loss: v u^(d - 1)
    features: jax.Array
    priced: bool = static()
    covariates: BasisChange | None = None
    least: jax.Array | None = None  # what has been taken from the loss, in the caller's units

    @property
    def norm(self) -> jax.Array:
        """The unit of linear coefficients, of the norms of functions, and of priced weights."""
        return self.y / self.features

    @property
    def coef(self) -> jax.Array:
        """The unit of c."""
        return (1 if self.priced else self.norm) / self.features

    @property
    def weights(self) -> jax.Array:
        return self.norm if self.priced else namespace(self.y).ones_like(self.y)

    def objective(self, value: jax.Array) -> jax.Array:
        value = value * self.slope * self.y
        return value if self.least is None else value + self.least

    def intercept(self, value: jax.Array) -> jax.Array:
        return value * self.y + self.origin

    def fields(
        self,
        outputs: tuple[int, ...],
        intercept: jax.Array,
        dual_coef: jax.Array,
        objective: jax.Array,
        lower_bound: jax.Array,
    ) -> dict[str, Any]:
        """Those fields of a `Result`, for outputs of shape () or (k,)."""
        level, fields = self.intercept(intercept), {}
        if self.covariates is not None:
            origin, both = self.covariates.origin, self.covariates.to_caller @ level
            level, coef = both[0].reshape(outputs), both[1:].reshape(-1, *outputs)
            fields = {"covariate_coef": coef, "_covariate_centre": (origin, level)}
            level -= origin @ coef
        return fields | {
            "intercept": level.reshape(outputs),
            "dual_coef": (dual_coef * self.coef).reshape(-1, *outputs),
            "objective": self.objective(objective),
            "lower_bound": self.objective(lower_bound),
        }

    def standard_intercept(self, earlier: EarlierIntercept) -> jax.Array:
        value, (_, coef, origin) = earlier.level.reshape(-1), earlier
        if self.covariates is not None and coef is not None and origin is not None:
            shift = self.covariates.origin - origin
            coef = coef.reshape(len(shift), -1)
            value = self.covariates.to_basis @ jnp.vstack([value + shift @ coef, coef])
        return (value - self.origin) / self.y

    def earlier_intercept(
        self, init: Any, outputs: tuple[int, ...], level: Any = None
    ) -> EarlierIntercept:
        """What `standard_intercept` takes, from a result or None. `level` replaces its own."""
        if level is None:
            level = np.zeros(outputs) if init is None else init._level
        coef = origin = None
        if self.covariates is not None:
            q = len(self.covariates.origin)
            coef, origin = np.zeros((q, *outputs)), np.zeros(q)
            if np.shape(getattr(init, "covariate_coef", ())) == coef.shape:
                coef, origin = init.covariate_coef, init._covariate_centre[0]
        return cast_leaves(EarlierIntercept._make([level, coef, origin]), "init", self.y.dtype)


class Standard(NamedTuple):
    """The risk and gamma in standard units, and what was wrong with the values as given."""

    risk: Risk
    gamma: jax.Array
    units: Units
    faults: Faults

    def with_features(self, unit: jax.Array) -> "Standard":
        """For features that are divided by `unit`, or kernels by its square."""
        gamma = self.gamma / unit if self.units.priced else self.gamma / unit / unit
        # XLA would turn a quotient by this gamma into one by a product of units, which underflows.
        gamma = lax.optimization_barrier(gamma)
        return self._replace(gamma=gamma, units=dataclasses.replace(self.units, features=unit))


def standard_form(
    y: Any,
    n_rows: int,
    dtype: Any,
    gamma: Any,
    loss: Loss,
    sample_weight: Any,
    fit_intercept: bool,
    priced: bool = False,
    covariates: Any = None,
) -> tuple[Standard, tuple[int, ...]]:
    """What a fit's arguments describe, and the shape of y's outputs: () or (k,)."""
    survival = None
    if isinstance(loss, Cox):  # It ignores a constant, so covariates are centred as if for one.
        survival, fit_intercept = cast(survival_targets(loss, y, n_rows), "y", dtype), True
    risk, outputs = make_risk(y, n_rows, dtype, loss, sample_weight, fit_intercept)
    origin = np.zeros(risk.y.shape[1], dtype)
    if risk.absorbs_offsets:
        counted = risk.weight > 0 if outputs else risk.weight[:, 0] > 0
        y, origin = as_shifted(y, "y", dtype, counted=counted)
        risk = dataclasses.replace(risk, y=y.reshape(n_rows, -1))
    gamma = cast_scalar(gamma, "gamma", dtype)
    covariates = as_covariates(covariates, risk.weight, dtype, risk.fit_intercept)
    standard = standardise(risk, origin, gamma, covariates, priced=priced)
    if isinstance(loss, _WithoutConjugate):
        standard = _above_its_least(standard, survival)
    return standard, outputs


@compiled()
def _above_its_least(standard: Standard, survival: jax.Array | None) -> Standard:
    """For a loss with no conjugate, whose bound needs a least value of 0. `survival` is Cox's y."""
    risk, gamma, units, faults = standard
    if survival is not None and risk.basis is not None and units.covariates is not None:
        basis, change = without_level(risk.basis, units.covariates)
        risk = dataclasses.replace(risk, basis=basis)
        units = dataclasses.replace(units, covariates=change)
    risk, more = smooth_risk(risk) if survival is None else cox_risk(risk, survival)
    units = dataclasses.replace(units, least=risk.offset(units.slope))
    return Standard(risk, gamma, units, faults | more)


@on_host_if_known("priced")
def standardise(
    risk: Risk, origin: jax.Array, gamma: jax.Array, covariates: Covariates | None, priced: bool
) -> Standard:
    """`origin` is what has been taken from y already."""
    xp, y, weight, loss = namespace(risk), risk.y, risk.weight, risk.loss
    faults, row_weight = risk.faults() | gamma_faults(gamma), power_of_two(xp.max(weight))
    weight, unit, slope = weight / row_weight, xp.ones_like(gamma), row_weight
    share = shares_of(weight)
    if risk.absorbs_offsets:
        centre = central_entry(y, weight)
        y, origin = y - centre, origin + centre
    y = without_fill(y, weight, xp.ones_like(y) * loss.classifies)
    if loss.log_link:
        y = xp.where(y < 0, 0, y)
        if risk.fit_intercept:  # A factor on y moves the intercept, and weighs the loss.
            factor = power_of_two(xp.mean(xp.sum(share * y, axis=0)))
            entry = constant(xp.max(y * (weight > 0)))  # Equal counts then become exactly 1.
            factor = xp.where(xp.all((y == entry) | (weight == 0)) & (entry > 0), entry, factor)
            y, origin, slope = y / factor, origin + xp.log(factor), slope * factor
    basis = change = None
    if covariates is not None:
        faults[BAD_COVARIATES] = not_finite(covariates.values)
        basis, change = orthonormal_basis(covariates, weight, risk.fit_intercept, FILL_RATIO)
        explained = constant(basis.T @ (share * y)) * loss.of_residual
        y = y - basis @ explained
        origin = explained + xp.pad(origin[None], ((0, len(explained) - 1), (0, 0)))
    if (degree := loss.degree) is not None:
        unit = power_of_two(xp.max(xp.where(weight > 0, xp.abs(y), 0)))
        y, loss, slope = y / unit, loss.in_units_of(unit), slope * unit ** (degree - 1)
    gamma = gamma / slope if priced else gamma * (unit / slope)
    units = Units(origin, unit, slope, xp.ones_like(unit), priced, change)
    risk = dataclasses.replace(risk, loss=loss, y=y, weight=weight, basis=basis)
    return Standard(risk, gamma, units, faults)


def central_entry(values: jax.Array, weight: jax.Array) -> jax.Array:
    """In each column, the entry of some weight that is nearest to the weighted mean.

    Unlike the mean, it leaves a constant column exactly zero, and follows no single outlier.
    """
    xp, (values, weight) = namespace(values, weight), constant((values, weight))
    values = xp.where(weight > 0, values, 0)
    mean = xp.sum(shares_of(weight) * values, axis=0)
    nearest = xp.argmin(xp.where(weight > 0, xp.abs(values - mean), xp.inf), axis=0)
    return xp.take_along_axis(values, nearest[None], axis=0)[0]


def without_fill(values: jax.Array, weight: jax.Array, replacement: Any = 0) -> jax.Array:
    """Centred `values` (m, d), with the fill values in rows of no weight replaced."""
    xp = namespace(values, weight)
    largest = xp.max(xp.where(weight > 0, xp.abs(values), 0), axis=0)
    return xp.where(xp.abs(values) / FILL_RATIO > largest, replacement, values)
