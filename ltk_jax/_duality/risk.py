"""Q, the summed loss, and its conjugate: the half of the dual that every fit shares.

The dual variable here is a = 2 gamma c, minus the slope of Q at the optimum. In these terms the
lower bound on min E(K) is `dual_value(a)` less the largest a'Ka / (4 gamma) over the kernel set.
"""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ltk_jax._base.arrays import divide, namespace
from ltk_jax._base.inputs import Faults, _as_real, cast, cast_leaves, not_finite
from ltk_jax._base.pytrees import pytree, static
from ltk_jax._numerics import linalg
from ltk_jax.losses import Cox, Loss, Pieces, Square

# Near the optimum one projection balances a dual variable. The others serve one that is far off.
_PROJECTIONS = 6


@pytree
class Risk:
    """Q(z) = sum_i w_i L(y_i, z_i). `y` is (m, k), and `weight` is (m, 1).

    What the solvers call the intercept is (k,); or with covariates (q, k), the coefficients of
    `basis`, (m, q), which spans them and any constant.
    """

    loss: Loss
    y: jax.Array
    weight: jax.Array
    fit_intercept: bool = static()
    basis: jax.Array | None = dataclasses.field(default=None, kw_only=True)

    @property
    def has_unpenalised(self) -> bool:
        return self.fit_intercept or self.basis is not None

    @property
    def ignores_origins(self) -> bool:
        """Whether a constant added to a column leaves the optimum as it is."""
        return self.fit_intercept

    @property
    def design(self) -> jax.Array:
        """The columns that are not penalised, (m, q), of which there may be none."""
        ones = jnp.ones((len(self.y), int(self.fit_intercept)), self.y.dtype)
        return ones if self.basis is None else self.basis

    @property
    def stand_in(self) -> "Risk":
        """One of the same shapes that has `pieces`. If this has none, its value is zero."""
        return self

    def about(self, z: jax.Array, dual: jax.Array | None = None) -> Self:
        """For a bound from the slope near z. Only a loss with no conjugate needs to know z."""
        return self

    def compensated(self) -> "Risk":
        """The same function of z, evaluated with more care. It has no derivative in the weights."""
        return self

    def unpenalised(self, intercept: jax.Array) -> jax.Array:
        """What the intercept adds to the predictions."""
        return intercept if self.basis is None else self.basis @ intercept

    def totals(self, dual: jax.Array) -> jax.Array:
        """The transpose of `unpenalised`. It is zero for a dual variable that is balanced."""
        return jnp.sum(dual, axis=0) if self.basis is None else self.basis.T @ dual

    def zero_intercept(self) -> jax.Array:
        return jnp.zeros_like(self.totals(self.y))

    def regressed(self, values: jax.Array) -> jax.Array:
        """The intercept that comes nearest to each column of `values`, in weighted squares."""
        if self.basis is not None:
            return self._normal_solve(self.weight, self.totals(self.weight * values))
        if not self.fit_intercept:
            return jnp.zeros_like(values[0])
        return divide(self.weight[:, 0] @ values, jnp.sum(self.weight))

    def _normal_solve(self, h: jax.Array, totals: jax.Array) -> jax.Array:
        """(B' diag(h) B)^-1 totals, with a column of h for each column of totals, or one."""
        matrices = jnp.einsum("mk,mp,mq->kpq", h, self.basis, self.basis)
        jitter = 4 * jnp.finfo(h.dtype).eps * jnp.trace(matrices, 0, 1, 2) / len(totals) ** 0.5
        matrices += jnp.where(jitter > 0, jitter, 1)[:, None, None] * np.eye(len(totals), dtype="i")
        sides = totals.T.reshape(len(matrices), -1, len(totals)).mT
        return linalg.cho_solve(linalg.cholesky(matrices), sides).mT.reshape(totals.T.shape).T

    @property
    def pieces(self) -> Pieces:
        return self.loss.pieces(self.y)

    @property
    def has_kinks(self) -> bool:
        return self.loss.has_kinks

    @property
    def is_square(self) -> bool:
        """Whether the best c for a given kernel has a closed form."""
        return isinstance(self.loss, Square)

    @property
    def absorbs_offsets(self) -> bool:
        """Whether a constant added to y moves the intercept and nothing else."""
        return self.fit_intercept and self.loss.of_residual

    def value(self, z: jax.Array) -> jax.Array:
        return jnp.sum(self.weight * self.loss(self.y, z))

    def null_value(self) -> jax.Array:
        """The loss of predicting 0."""
        return self.value(jnp.zeros_like(self.y))

    def derivatives(self, z: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The slope and curvature of Q in each entry of z."""
        return jax.jvp(jax.grad(self.value), (z,), (jnp.ones_like(z),))

    def join(self, t: jax.Array) -> jax.Array:
        """The dual variable of the pieces' variables t."""
        return self.weight * jnp.sum(self.pieces.sign * t, axis=0)

    def split(self, dual: jax.Array) -> jax.Array:
        """The pieces' variables, within their bounds, that come nearest to `dual`."""
        sign, _, lower, upper = self.pieces
        return jnp.clip(sign * divide(dual, self.weight), lower, upper)

    def feasible(self, dual: jax.Array) -> jax.Array:
        """A nearby point where Q* is finite, summing to zero if there is an intercept.

        Zero is always feasible, so shrinking the heavier sign keeps both bounds and exact zeros.
        With covariates, a point that is far from `is_balanced` may not get there.
        """
        if self.basis is not None:
            return self.join(lax.fori_loop(0, _PROJECTIONS, self._project, self.split(dual)))
        dual = self.join(self.split(dual))
        if not self.fit_intercept:
            return dual
        above, below = jnp.maximum(dual, 0), jnp.maximum(-dual, 0)
        total_above, total_below = above.sum(0), below.sum(0)
        common = jnp.minimum(total_above, total_below)
        return above * divide(common, total_above) - below * divide(common, total_below)

    def _project(self, _: int, t: jax.Array) -> jax.Array:
        """Towards balance. Each variable moves in proportion to its room within its bounds."""
        sign, (lower, upper) = self.pieces.sign, self.pieces[2:]
        rooms = [jnp.abs(t - bound) for bound in (lower, upper) if bound is not None]
        room = jnp.min(jnp.stack(rooms), axis=0) if rooms else jnp.ones_like(t[..., :1])
        h = lax.stop_gradient(self.weight * jnp.sum(room, axis=0))
        change = self.unpenalised(self._normal_solve(h, self.totals(self.join(t))))
        # It may reach a bound, as it must where a category has only one outcome.
        return jnp.clip(t - sign * lax.stop_gradient(room) * change, lower, upper)

    def is_balanced(self, dual: jax.Array) -> jax.Array:
        """Whether the dual variable is orthogonal to the covariates, but for rounding."""
        assert self.basis is not None
        sizes = jnp.max(jnp.abs(self.basis).T @ jnp.abs(dual), axis=0)
        return jnp.all(jnp.abs(self.totals(dual)) <= 8 * jnp.finfo(dual.dtype).eps * sizes)

    def or_zero(self, coef: jax.Array, bound: jax.Array) -> jax.Array:
        """What proves a `bound`: c, or if that could not be balanced then zero."""
        if self.basis is None:
            return coef
        return jnp.where((bound > 0) | self.is_balanced(coef), coef, 0)

    def is_separated(self, intercept: jax.Array) -> jax.Array | None:
        """Whether the covariates alone classify some output perfectly, if that could be so."""
        if self.basis is None or not self.loss.classifies:
            return None
        counted = jnp.broadcast_to(self.weight > 0, self.y.shape)
        has_both = jnp.any(counted & (self.y > 0), 0) & jnp.any(counted & (self.y < 0), 0)
        return jnp.any(
            has_both & jnp.all(self.y * self.unpenalised(intercept) > 0, 0, where=counted)
        )

    def dual_value(self, dual: jax.Array) -> jax.Array:
        """-Q*(-dual), at a feasible point."""
        t = self.split(dual)
        return jnp.sum(self.weight * (t * self.pieces.gain - self.loss.conjugate(self.y, t)))

    def kink_rounding(self, z: jax.Array, error: jax.Array) -> jax.Array:
        """What Q may gain where an `error` in z crosses a kink, which no slope foretells."""
        if not self.has_kinks:
            return jnp.zeros((), z.dtype)
        return jnp.abs(self.value(z + error) + self.value(z - error) - 2 * self.value(z))

    def faults(self) -> Faults:
        xp, y, weight = namespace(self), self.y, self.weight
        return Faults(
            {
                "y contains NaN or infinity. Drop those rows, or fill them.": not_finite(y),
                **self.loss.faults(xp.where(weight > 0, y, 1)),
                "sample_weight contains NaN or infinity. Give a row 0 to leave it out.": not_finite(
                    weight
                ),
                "sample_weight has negative entries. Weights must be zero or more.": xp.any(
                    weight < 0
                ),
            }
        )


def make_risk(
    y: Any, n_rows: int, dtype: Any, loss: Loss, sample_weight: Any, fit_intercept: bool
) -> tuple[Risk, tuple[int, ...]]:
    """The `Risk` that a fit's arguments describe, and the shape of y's outputs: () or (k,)."""
    if not isinstance(loss, Loss):
        raise ValueError(
            f"loss must be an instance from ltk_jax.losses, such as Hinge(), not {loss!r}."
        )
    loss = cast_leaves(loss, "The loss's parameter", dtype)
    if any(np.ndim(parameter) for parameter in vars(loss).values()):
        raise ValueError("The loss's parameter must be one number. For several, use jax.vmap.")
    if isinstance(loss, Cox):
        y = survival_targets(loss, y, n_rows)[:, 1]
    try:
        y = cast(y, "y", dtype)
    except ValueError as error:
        raise ValueError(
            f"{error} Convert class labels with np.where(y == positive_class, 1, -1)."
        ) from None
    if y.ndim not in (1, 2) or len(y) != n_rows or y.size == 0:
        raise ValueError(
            f"y must have shape ({n_rows},) or ({n_rows}, k), with a row for each training row "
            f"and at least one entry, but has shape {y.shape}."
        )
    weight = cast(
        np.ones(n_rows) if sample_weight is None else sample_weight, "sample_weight", dtype
    )
    if weight.shape != (n_rows,):
        raise ValueError(f"sample_weight must have shape ({n_rows},), but has {weight.shape}.")
    risk = Risk(loss, y.reshape(n_rows, -1), weight.reshape(-1, 1), bool(fit_intercept))
    return risk, y.shape[1:]


def survival_targets(loss: Cox, y: Any, n_rows: int) -> Any:
    """Only the order of the times counts, so large ones become ranks, which no dtype rounds."""
    if (y := loss._columns(_as_real(y, "y"))).shape != (n_rows, 2):
        raise ValueError(
            f"For the Cox loss y must have shape ({n_rows}, 2): each row's time, and then 1 for an "
            f"event or 0 if censored. It has shape {y.shape}."
        )
    if not isinstance(y, np.ndarray):
        return y
    time, ranks = y[:, 0], np.unique(y[:, 0], return_inverse=True)[1]
    return np.column_stack([np.where((time > 1) & (time < np.inf), 2 + ranks, time), y[:, 1]])
