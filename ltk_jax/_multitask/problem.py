"""The problem of the task fits, and the certificate of a candidate solution."""

import jax
import jax.numpy as jnp

from ltk_jax._base.arrays import root
from ltk_jax._base.pytrees import pytree, select
from ltk_jax._duality.result import relative_gap
from ltk_jax._multitask.penalty import Frame, Penalty
from ltk_jax._multitask.rows import TaskRisk, TaskRows


@pytree
class Candidate:
    """V = D U and the intercepts (T,), with the variables t of the loss's pieces, and their gap.

    `dual` is the feasible point, (m,), that t leads to and that proves `lower_bound`.
    """

    V: jax.Array
    intercept: jax.Array
    U: jax.Array
    frame: Frame
    t: jax.Array
    dual: jax.Array
    objective: jax.Array
    lower_bound: jax.Array
    gap: jax.Array

    def or_better(self, other: "Candidate", tol: jax.Array) -> "Candidate":
        """The one with the smaller gap, unless a poor bound hides a clearly better model."""
        apart = jnp.abs(other.objective - self.objective) > 1e-3 * self.objective
        better = jnp.where(apart, other.objective < self.objective, other.gap < self.gap)
        return select(better | (other.gap <= tol) | jnp.isnan(self.gap), other, self)


@pytree
class TaskProblem:
    """Minimise Q(offset + <w_t, x> + b_t) + gamma Omega(V). `offset` is (m,), or None for 0.

    If X stands for a kernel, `blur` bounds how far the kernel's eigenvalues exceed those of X X'.
    """

    rows: TaskRows
    risk: TaskRisk
    gamma: jax.Array
    penalty: Penalty
    offset: jax.Array | None = None
    blur: jax.Array | None = None

    def change(self, V: jax.Array, intercept: jax.Array) -> jax.Array:
        """The predictions without the offset, (m,)."""
        z = self.rows.predict(self.penalty.lift(V))
        return z + self.rows.spread(intercept) if self.risk.fit_intercept else z

    def predict(self, V: jax.Array, intercept: jax.Array) -> jax.Array:
        z = self.change(V, intercept)
        return z if self.offset is None else z + self.offset

    def collect(self, values: jax.Array) -> jax.Array:
        """The transpose of `change` in V."""
        return self.penalty.lower(self.rows.collect(values))

    def largest_kernel(self) -> jax.Array:
        """A bound on the eigenvalues of the kernel on W."""
        penalty = self.penalty
        return penalty.stretch() * jnp.maximum(penalty.largest(self.gamma.dtype), penalty.fixed())

    def lower_bound(self, dual: jax.Array) -> jax.Array:
        """The bound that a feasible dual point, (m,), proves, less an allowance for rounding."""
        eps, c = jnp.finfo(dual.dtype).eps, dual / (2 * self.gamma)
        # The root of the support is a norm of U, so an error in U adds to it at most its own norm.
        error = 2 * eps * root(self.largest_kernel() * (c**2 @ self.rows.squares))
        worst = (root(self.penalty.support(self.collect(c))) + error) ** 2 * (1 + 16 * eps)
        if self.blur is not None:
            worst += self.largest_kernel() * self.blur * jnp.sum(c**2)
        bound = self.risk.dual_value(dual) - self.risk.dual_rounding(dual) - self.gamma * worst
        if self.offset is None:
            return bound
        return bound - jnp.sum(dual * self.offset + 4 * eps * jnp.abs(dual * self.offset))

    def certify(
        self, V: jax.Array, intercept: jax.Array, U: jax.Array, frame: Frame, t: jax.Array
    ) -> Candidate:
        """The candidate for what `Penalty.prox` returned."""
        z, sizes = self.predict(V, intercept), jnp.sum(self.penalty.lift(V) ** 2, axis=1)
        objective = self.risk.value(z) + self.gamma * self.penalty.value(U, frame)
        error = jnp.finfo(z.dtype).eps * root(self.rows.squares * self.rows.spread(sizes))
        dual = self.risk.feasible(self.risk.join(t))
        bound = self.lower_bound(dual) - self.risk.kink_rounding(z, error)
        gap = relative_gap(objective, bound, self.risk.null_value())
        return Candidate(V, intercept, U, frame, t, dual, objective, bound, gap)
