"""The problem of the task fits, and the certificate of a candidate solution."""

import jax
import jax.numpy as jnp

from ltk_jax._base.arrays import root
from ltk_jax._base.pytrees import pytree, select
from ltk_jax._duality.bound import lower_bound, relative_gap
from ltk_jax._multitask.penalty import Eigenbasis, TaskPenalty
from ltk_jax._multitask.rows import TaskRisk, TaskRows

# Objectives that differ by this share outweigh their gaps: it is the loosest default tol.
_CLEARLY = 1e-3


@pytree
class TaskCandidate:
    """V = D U and the intercepts (T,), with the variables t of the loss's pieces, and their gap.

    `dual` is the feasible point that t leads to and that proves `lower_bound`.
    """

    V: jax.Array
    intercept: jax.Array
    U: jax.Array
    eigen: Eigenbasis
    t: jax.Array
    dual: jax.Array
    objective: jax.Array
    lower_bound: jax.Array
    gap: jax.Array

    def or_better(self, other: "TaskCandidate", tol: jax.Array) -> "TaskCandidate":
        """The one with the smaller gap, unless a poor bound hides a clearly better model."""
        apart = jnp.abs(other.objective - self.objective) > _CLEARLY * self.objective
        better = jnp.where(apart, other.objective < self.objective, other.gap < self.gap)
        return select(better | (other.gap <= tol) | jnp.isnan(self.gap), other, self)


@pytree
class TaskProblem:
    """Minimise Q(<w_t, x> + b_t) + gamma Omega(V). `squares` holds each row's squared norm.

    If X stands for a kernel, `blur` bounds how far the kernel's eigenvalues exceed those of X X'.
    """

    rows: TaskRows
    squares: jax.Array
    risk: TaskRisk
    gamma: jax.Array
    penalty: TaskPenalty
    blur: jax.Array | None

    def predict(self, V: jax.Array, intercept: jax.Array) -> jax.Array:
        z = self.rows.predict(self.penalty.lift(V))
        return z + self.rows.layout.spread(intercept) if self.risk.fit_intercept else z

    def collect(self, values: jax.Array) -> jax.Array:
        """The transpose of `predict` in V."""
        return self.penalty.lower(self.rows.collect(values))

    def largest_kernel(self) -> jax.Array:
        """A bound on the eigenvalues of the kernel on W."""
        penalty = self.penalty
        return penalty.stretch() * jnp.maximum(penalty.largest(self.gamma.dtype), penalty.fixed())

    def lower_bound(self, dual: jax.Array) -> jax.Array:
        """The bound that a feasible dual point proves, less an allowance for rounding."""
        eps, c = jnp.finfo(dual.dtype).eps, dual / (2 * self.gamma)
        # The root of the support is a norm of U, so an error in U adds to it at most its own norm.
        error = 2 * eps * root(self.largest_kernel() * jnp.sum(c**2 * self.squares))
        worst = (root(self.penalty.support(self.collect(c))) + error) ** 2 * (1 + 16 * eps)
        if self.blur is not None:
            worst += self.largest_kernel() * self.blur * jnp.sum(c**2)
        return lower_bound(self.risk, dual, self.gamma * worst)

    def rounding(self, V: jax.Array) -> jax.Array:
        """An allowance for that in each prediction."""
        sizes = self.rows.layout.spread(jnp.sum(self.penalty.lift(V) ** 2, axis=1))
        return jnp.finfo(V.dtype).eps * root(self.squares * sizes)

    def certify(
        self, V: jax.Array, intercept: jax.Array, U: jax.Array, eigen: Eigenbasis, t: jax.Array
    ) -> TaskCandidate:
        """The candidate for what `TaskPenalty.prox` returned."""
        z = self.predict(V, intercept)
        objective = self.risk.value(z) + self.gamma * self.penalty.value(U, eigen)
        dual = self.risk.feasible(self.risk.join(t))
        bound = self.lower_bound(dual) - self.risk.kink_rounding(z, self.rounding(V))
        gap = relative_gap(objective, bound, self.risk.null_value())
        return TaskCandidate(V, intercept, U, eigen, t, dual, objective, bound, gap)
