"""Sums and means over the rows that are still at risk, in linear time once they are sorted.

With the latest time first, a risk set is a prefix. Each sum is taken relative to the largest term
so far, so no range of predictions overflows it.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ltk_jax._base.arrays import divide, inverse_permutation

_LONGEST_FLOAT32_SUM = 4096  # Beyond it, adding the terms one by one would lose too many digits.
_MOST_EXCESS = 30  # Only a row of no weight can lie above the largest term.


def _recurrence(decay: jax.Array, terms: jax.Array) -> jax.Array:
    """s_i = decay_i s_(i-1) + terms_i, down the first axis."""
    Pair = tuple[jax.Array, jax.Array]

    def joined(first: Pair, second: Pair) -> Pair:
        return first[0] * second[0], second[0] * first[1] + second[1]

    def add(total: jax.Array, row: Pair) -> Pair:
        total = row[0] * total + row[1]
        return total, total

    is_exact = terms.dtype == jnp.float64 or len(terms) <= _LONGEST_FLOAT32_SUM
    if is_exact and jax.default_backend() == "cpu":
        return lax.scan(add, jnp.zeros_like(terms[0]), (decay, terms))[1]
    return lax.associative_scan(joined, (decay, terms))[1]


def _running_max(values: jax.Array) -> jax.Array:
    if jax.default_backend() != "cpu":
        return lax.cummax(values)
    return lax.scan(lambda top, x: (lax.max(top, x),) * 2, values[0], values)[1]


def _earlier(values: jax.Array) -> jax.Array:
    return jnp.concatenate([jnp.zeros_like(values[:1]), values])[:-1]


class Contrasts(NamedTuple):
    """T, which takes from each row of an (m, k) array the weighted mean of those that outlast it.

    Attributes:
        order, place: As in `RiskSets`.
        share, rest: In that order, each row's share of the weight so far, and 1 less that, (m, 1).
    """

    order: jax.Array
    place: jax.Array
    share: jax.Array
    rest: jax.Array

    def apply(self, rows: jax.Array) -> jax.Array:
        """T v."""
        return rows - _earlier(_recurrence(self.rest, self.share * rows[self.order]))[self.place]

    def solve(self, rows: jax.Array) -> jax.Array:
        """The v whose T v is given."""
        return rows + _earlier(jnp.cumsum(self.share * rows[self.order], axis=0))[self.place]


class RiskSets(NamedTuple):
    """The rows from the latest time down, with each time's events last.

    Attributes:
        place, last: Each row's place in that `order`, and that of its last tie.
        first: For an event, the place of the first event at its time.
    """

    order: jax.Array
    place: jax.Array
    last: jax.Array
    first: jax.Array

    @classmethod
    def of(cls, time: jax.Array, is_event: jax.Array) -> "RiskSets":
        order = jnp.lexsort((is_event, -time))
        last = jnp.searchsorted(-time[order], -time, side="right") - 1
        place = inverse_permutation(order)
        first = jnp.arange(len(order), dtype=last.dtype)
        first = first.at[last].min(jnp.where(is_event, place, last).astype(last.dtype))[last]
        return cls(*(x.astype(jnp.int32) for x in (order, place, last, first)))

    def _sums(self, z: jax.Array, weight: jax.Array) -> tuple[jax.Array, ...]:
        """In order: the largest z so far; and relative to it, the decays, terms and sums."""
        z, weight = z[self.order], weight[self.order]
        least = jnp.min(z, where=weight > 0, initial=jnp.max(z))
        top = _running_max(lax.stop_gradient(jnp.where(weight > 0, z, least)))
        decay = jnp.exp(jnp.append(top[:1], top)[:-1] - top)
        terms = weight * jnp.exp(jnp.minimum(z - top, _MOST_EXCESS))
        return top, decay, terms, _recurrence(decay, terms)

    def odds(self, z: jax.Array, weight: jax.Array) -> tuple[jax.Array, jax.Array]:
        """log sum over t_j >= t_i of w_j exp(z_j - z_i), for vectors (m,); and for an event, the
        share of that sum from rows that are not events at its time.
        """
        top, decay, _, sums = self._sums(z, weight)
        total = jnp.where(sums > 0, sums, 1)[self.last]
        others = (decay * _earlier(sums))[self.first] * jnp.exp(top[self.first] - top[self.last])
        return jnp.log(total) + (top[self.last] - z), others / total

    def contrasts(self, z: jax.Array, weight: jax.Array) -> Contrasts:
        """Under the weights w exp(z)."""
        _, decay, terms, sums = self._sums(z, weight)
        share, rest = divide(terms, sums), divide(decay * _earlier(sums), sums)
        return Contrasts(self.order, self.place, share[:, None], rest[:, None])
