"""c'G c for one c, made ready to be evaluated at many positions."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ltk_jax._continuous.problem import Domain
from ltk_jax.kernels._custom import CHUNK_ENTRIES
from ltk_jax.kernels._family_grams import BlockGrams

_LANES = 16
_PAIRS_AT_ONCE = 8192  # so that their terms stay in the cache, for every lane


class QuadraticForm(NamedTuple):
    """The value and the slope at a position, and at how many to take them under one `vmap`."""

    value_and_slope: Callable[[jax.Array], tuple[jax.Array, jax.Array]]
    lanes: int


def pairs_of_rows(
    distances: jax.Array, coef: jax.Array, turn: jax.Array, shifts: int
) -> tuple[jax.Array, jax.Array]:
    """The distances (P, m shifts) of one turn's pairs of rows, and their factors in the form.

    Row i is paired with row i + s, cyclically, for `shifts` values of s in each turn. Going up to
    m / 2 meets each pair once, or twice if s is exactly m / 2. Pairs beyond have a factor of 0.
    """
    m = len(coef)
    rows = jnp.tile(jnp.arange(m), shifts)
    s = turn * shifts + 1 + jnp.repeat(jnp.arange(shifts), m)
    partners = (rows + s) % m
    products = jnp.sum(coef[rows] * coef[partners], axis=1) * jnp.clip(m - 2 * s + 1, 0, 2)
    return distances[:, rows, partners], products


def make_form(domain: Domain, coef: jax.Array) -> QuadraticForm:
    """With a few blocks, all lanes share one pass over the distinct pairs, and form no Gram."""
    m = len(coef)
    if not isinstance(domain.grams, BlockGrams):
        lanes = max(1, min(CHUNK_ENTRIES // 32 // m**2, _LANES))
        return QuadraticForm(
            jax.value_and_grad(lambda position: domain.form(position, coef)), lanes
        )

    distances, turns = domain.grams.distances, max(1, math.ceil(m * (m // 2) / _PAIRS_AT_ONCE))
    shifts = max(1, math.ceil(m // 2 / turns))
    turns = max(1, math.ceil(m // 2 / shifts))
    pairs = lax.map(lambda turn: pairs_of_rows(distances, coef, turn, shifts), jnp.arange(turns))
    Sums = tuple[jax.Array, jax.Array]

    def value_and_slope(position: jax.Array) -> Sums:
        rates, pull_back = jax.vjp(domain.chart.params, position)

        def add(sums: Sums, part: Sums) -> tuple[Sums, None]:
            apart, products = part
            terms = jnp.exp(-rates @ apart)
            return (sums[0] + terms @ products, sums[1] - (apart * products) @ terms), None

        (value, slope), _ = lax.scan(add, (jnp.sum(coef**2), jnp.zeros_like(rates)), pairs)
        return value, pull_back(slope)[0]

    return QuadraticForm(value_and_slope, _LANES)
