"""A model that is evaluated, and the best such model so far."""

import dataclasses

import jax
import jax.numpy as jnp

from ltk_jax._base.pytrees import pytree, select
from ltk_jax._mkl.pairs import Point
from ltk_jax._mkl.problem import Bound, Model


@pytree
class Probe:
    """A point to evaluate. `vanishes` marks the pairs whose slack seems zero at the optimum."""

    point: Point
    vanishes: jax.Array


@pytree
class Solution:
    """A model, with what certifies it and what its derivatives need.

    Attributes:
        probe: Where the model came from, with its multipliers.
        fitted: K c.
        doubt: What the objective may have gained by rounding; inf for weights outside the region.
        bound: The best bound found, which may come from another c.
        shortfall: The status to report if the gap is above the tolerance.
    """

    model: Model
    probe: Probe
    fitted: jax.Array
    scores: jax.Array
    objective: jax.Array
    doubt: jax.Array
    bound: Bound
    shortfall: jax.Array
    n_iter: jax.Array

    @property
    def lower_bound(self) -> jax.Array:
        return self.bound.value - self.doubt

    def improved(self, new: "Solution", may_answer: jax.Array, is_whole: jax.Array) -> "Solution":
        """With the model of `new`, if it `may_answer`, and its bound, if whole, where better."""
        cost, new_cost = self.objective + self.doubt, new.objective + new.doubt
        better = may_answer & ((new_cost <= cost) | jnp.isnan(cost))
        higher = is_whole & ((new.bound.value >= self.bound.value) | jnp.isnan(self.bound.value))
        return dataclasses.replace(
            select(better, new, self),
            bound=select(higher, new.bound, self.bound),
            shortfall=new.shortfall,
            n_iter=new.n_iter,
        )
