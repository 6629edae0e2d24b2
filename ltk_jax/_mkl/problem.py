"""The problem on finitely many kernels, its solution, and the evaluation that certifies one."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ltk_jax._base.pytrees import pytree, select
from ltk_jax._duality.bound import (
    factored_rounding,
    form_rounding,
    image_rounding,
    lower_bound,
    relative_gap,
)
from ltk_jax._duality.gram import Gram
from ltk_jax._duality.risk import Risk
from ltk_jax._mkl.weight_set import WeightSet
from ltk_jax._mkl.weight_system import WeightSystem
from ltk_jax.operators._protocol import KernelOperator
from ltk_jax.operators._psd import psd_tolerance


class Model(NamedTuple):
    """f = sum_j weights_j K_j coef + intercept, with shapes (n,), (m, k) and as in `Risk`."""

    weights: jax.Array
    coef: jax.Array
    intercept: jax.Array


class Primal(NamedTuple):
    """A model's coefficients of features, if it keeps any; K c, its penalty, and its rounding."""

    linear_coef: jax.Array | None
    fitted: jax.Array
    penalty: jax.Array
    error: jax.Array


class Bound(NamedTuple):
    """A lower bound, with the c and the multipliers of the region's rows that prove it."""

    value: jax.Array
    coef: jax.Array
    multipliers: jax.Array
    weights: jax.Array | None = None  # if the problem has `anchored` it


class ActiveSet(NamedTuple):
    """What the derivatives hold fixed.

    Attributes:
        on_kink: The pieces of the loss whose kink a prediction sits on, (pieces, m, k).
        x, free: The weights and the region's auxiliary variables, and those that are positive.
        binding, multipliers: For each of the region's rows, and then for the ball.
    """

    on_kink: jax.Array
    x: jax.Array
    free: jax.Array
    binding: jax.Array
    multipliers: jax.Array

    @classmethod
    def of_smooth_loss(
        cls, risk: Risk, x: jax.Array, binding: jax.Array, multipliers: jax.Array, nu: Any = 0
    ) -> "ActiveSet":
        """From the region's rows, and the multiplier of a ball that binds if there is one."""
        on_kink = jnp.zeros(risk.pieces.sign.shape, bool)
        return cls(on_kink, x, x > 0, jnp.append(binding, True), jnp.append(multipliers, nu))


class Solution(NamedTuple):
    """A model, with what certifies it and what its derivatives need.

    Attributes:
        fitted: K c.
        rounding: What the objective may have gained by it; inf for weights outside the region.
        on_boundary: Whether the slacks that vanish at the optimum were set to exactly zero.
        bound: The best bound found, which may come from another c.
        decomposition: For the square loss on fixed weights, the factor of the rows' equations.
        outlook: The weights that the derivative predicts at another gamma, if that was asked.
        linear_coef: The features' coefficients, if the problem has `refined` them beyond c.
    """

    model: Model
    active: ActiveSet
    fitted: jax.Array
    scores: jax.Array
    objective: jax.Array
    rounding: jax.Array
    on_boundary: jax.Array
    bound: Bound
    decomposition: jax.Array | None = None
    outlook: jax.Array | None = None
    linear_coef: jax.Array | None = None

    @property
    def lower_bound(self) -> jax.Array:
        return self.bound.value - self.rounding

    def moving(self, model: Model, scores: jax.Array, objective: jax.Array) -> "Solution":
        """With these differentiable forms of its numbers. The bound moves with them."""
        value = self.bound.value + (objective - self.objective)
        bound = self.bound._replace(
            value=value, coef=self.bound.coef + (model.coef - self.model.coef)
        )
        return self._replace(model=model, scores=scores, objective=objective, bound=bound)

    def improved(self, new: "Solution", scanned: jax.Array, handicap: jax.Array) -> "Solution":
        """With the model of `new` if that is better, and its bound if that covers every kernel.

        A model off the boundary has no exact zeros, so it must be better by the share `handicap`.
        """
        old_cost, new_cost = (
            (each.objective + each.rounding) * jnp.where(each.on_boundary, 1, 1 + handicap)
            for each in (self, new)
        )
        higher = scanned & (new.bound.value >= self.bound.value)
        kept = select(new_cost <= old_cost, new, self)
        return kept._replace(bound=select(higher, new.bound, self.bound))


@pytree
class MKLProblem:
    """Minimise Q(K c + b) + gamma c'K c + the weights' cost, with K = sum_j lambda_j K_j.

    `images` always means every K_j c, (n, m, k), and kernel j's score is gamma c'K_j c.
    A subclass may make K concave in the weights instead. The images are then K c's derivatives.
    """

    kernels: KernelOperator
    risk: Risk
    gamma: jax.Array
    weight_set: WeightSet

    @property
    def is_factored(self) -> bool:
        return getattr(self.kernels, "is_factored", False)

    def scores(self, coef: jax.Array, images: jax.Array) -> jax.Array:
        return self.gamma * jnp.sum(images * coef, axis=(1, 2))

    def scores_at(self, coef: jax.Array) -> jax.Array:
        return self.scores(coef, self.kernels.apply(coef))

    def combine(self, weights: jax.Array) -> Gram:
        return self.kernels.combine(weights)

    def penalty(self, weights: jax.Array, coef: jax.Array) -> jax.Array:
        """gamma c'K c, in a form that can be differentiated."""
        return weights @ self.scores_at(coef)

    def images(self, model: Model, live: jax.Array) -> jax.Array:
        """Those in the mask `live`."""
        return self.kernels.apply(model.coef, live)

    def remainder(self, model: Model) -> Any:
        """What the penalty has beyond weights times scores."""
        return 0

    def anchored(self, bound: Bound, weights: jax.Array) -> Bound:
        """With the weights of its scores and `remainder`, if those depend on any."""
        return bound

    def diagonal(self, weights: jax.Array, diagonals: jax.Array) -> jax.Array:
        """That of K, from those of the kernels."""
        return weights @ diagonals

    def weight_system(
        self, model: Model, white: jax.Array, free: jax.Array, jitter: jax.Array
    ) -> WeightSystem:
        """The weights' equations about a model, whose whitened images are given."""
        return WeightSystem(self.weight_set, white, free, jitter)

    def gap(self, solution: Solution) -> jax.Array:
        return relative_gap(solution.objective, solution.lower_bound, self.risk.null_value())

    def reveals_indefinite(self, coef: jax.Array, scores: jax.Array) -> jax.Array:
        """Whether some score is more negative than rounding in its kernel can explain."""
        largest = self.gamma * jnp.sum(self.kernels.diagonals(), axis=1) * jnp.sum(coef**2)
        return jnp.any(scores < -psd_tolerance(coef.dtype) * largest)

    def rounded_up(self, coef: jax.Array, scores: jax.Array, diagonals: jax.Array) -> jax.Array:
        if self.is_factored:
            return scores + self.gamma * factored_rounding(coef, diagonals, scores / self.gamma)
        return scores + self.gamma * form_rounding(coef, diagonals)

    def image_rounding(self, model: Model, fitted: jax.Array, diagonals: jax.Array) -> jax.Array:
        """The rounding to allow for in each entry of `fitted`, which is K c."""
        return image_rounding(model.coef, self.diagonal(model.weights, diagonals))

    def bend_rounding(self, curvature: jax.Array, error: jax.Array) -> jax.Array:
        """What a smooth loss may gain by that `error`, beyond what its slope foretells.

        Through features, the error in K c is no error of the features' coefficients.
        """
        return jnp.sum(curvature * error**2) / 8 * (not self.is_factored)

    def refined(self, weights: jax.Array, dual: jax.Array, step: jax.Array) -> Primal | None:
        """The model at 2 gamma c = dual + step, if it can keep more digits than that sum."""
        return None

    def bound(
        self,
        coef: jax.Array,
        scores: jax.Array,
        diagonals: jax.Array,
        multipliers: jax.Array,
        remainder: Any = 0,
    ) -> Bound:
        """What a c that suits the loss proves, shrunk if need be, allowing for rounding."""
        scores = self.rounded_up(coef, scores, diagonals)
        support, share = self.weight_set.support(scores, multipliers, self.risk.null_value())
        if share is not None:
            coef, remainder = jnp.sqrt(share) * coef, share * remainder
            multipliers = share * multipliers
        support += remainder
        value = lower_bound(self.risk, 2 * self.gamma * coef, support)
        return Bound(value, self.risk.or_zero(coef, value), multipliers)

    def unsolved(self, x: jax.Array, coef: jax.Array, intercept: jax.Array) -> Solution:
        """A start, on which any evaluation improves."""
        weights, multipliers = x[: self.weight_set.n], self.weight_set.slacks(x) * 0
        active = ActiveSet.of_smooth_loss(self.risk, x, multipliers > 0, multipliers)
        worst = jnp.full_like(self.gamma, jnp.inf)
        bound, no = Bound(-worst, coef, multipliers), jnp.asarray(False)
        model = Model(weights, coef, intercept)
        return Solution(model, active, coef, weights, worst, worst, no, bound)
