"""Step 2 of the algorithm: which kernels of a family make c'G c largest."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ltk_jax._continuous.certificate import bound_form, survey_form
from ltk_jax._continuous.domain import Box, Catalogue, Domain
from ltk_jax._jax import n_devices, root, select, spread_over_devices
from ltk_jax._solvers.ascent import ascend
from ltk_jax.kernels._family_grams import CHUNK_ENTRIES, BlockGrams

_SCREENED_PER_START = 16
_MOST_STEPS = 150
_FEW_DIMENSIONS = 8
_MOST_CLIMBS = 16
PEAKS = 4  # how many an interpolant gives


class Peaks(NamedTuple):
    """Positions with their values of c'G c.

    A value is -inf for a place left empty, and NaN if some kernel met was not finite.
    """

    positions: jax.Array
    values: jax.Array

    def plus(self, other: "Peaks") -> "Peaks":
        return jax.tree.map(lambda *parts: jnp.concatenate(parts), self, other)


def has_few_rates(domain: Domain) -> bool:
    """Whether `survey` and `prove` apply."""
    return isinstance(domain.grams, BlockGrams) and len(domain.grams.distances) <= 2


def _measured(domain: Domain, coef: jax.Array, positions: jax.Array) -> Peaks:
    values = lax.map(lambda position: domain.form(position, coef), positions)
    return Peaks(positions, jnp.where(jnp.isfinite(values), values, jnp.nan))


def survey(domain: Domain, coef: jax.Array) -> Peaks:
    """A quick look over the whole box."""
    assert isinstance(domain.grams, BlockGrams)
    assert isinstance(domain.chart, Box)
    return _measured(domain, coef, survey_form(domain.grams.distances, domain.chart, coef, PEAKS))


def prove(domain: Domain, coef: jax.Array, width: int, slack: jax.Array) -> tuple[Peaks, jax.Array]:
    """The highest peaks, and a bound over the whole box. `width` is the number of columns."""
    assert isinstance(domain.grams, BlockGrams)
    assert isinstance(domain.chart, Box)
    positions, bound = bound_form(domain.grams.distances, domain.chart, coef, width, slack, PEAKS)
    return _measured(domain, coef, positions), jnp.where(jnp.isnan(bound), jnp.inf, bound)


def enumerate_all(domain: Domain, coef: jax.Array) -> tuple[Peaks, jax.Array]:
    """Every kernel of a finite family, and a bound that allows for rounding in their forms."""
    assert isinstance(domain.chart, Catalogue)
    (m, k), eps = coef.shape, jnp.finfo(coef.dtype).eps

    def bounded_form(position: jax.Array) -> tuple[jax.Array, jax.Array]:
        gram = domain.gram(position)
        value = jnp.sum(jnp.sum(coef * (gram @ coef), axis=0))
        size = jnp.vdot(jnp.abs(coef), jnp.abs(gram) @ jnp.abs(coef))
        value = jnp.where(jnp.isfinite(size), value, jnp.nan)
        return value, value + 1.02 * eps * (m + k + 8) * size

    positions = jnp.arange(len(domain.chart.table), dtype=coef.dtype)[:, None]
    values, bounds = lax.map(bounded_form, positions)
    return Peaks(positions, values), jnp.max(bounds)


def climb(
    domain: Domain,
    coef: jax.Array,
    key: jax.Array,
    n_starts: int,
    negligible: Callable[[jax.Array], jax.Array],
    kept: jax.Array,
    in_use: jax.Array,
) -> Peaks:
    """Ascend from the best of many screened points, and from the `kept` positions `in_use`."""
    extent = domain.chart.extent
    points = _screened(key, _SCREENED_PER_START * n_starts, len(extent), coef.dtype)
    screened = _measured(domain, coef, points.reshape(-1, len(extent))).values
    # The best of each group, not the best overall, which would all lie on one hill.
    best = jnp.argmax(screened.reshape(points.shape[:2]), axis=1)
    starts = jnp.concatenate([points[jnp.arange(n_starts), best], kept[jnp.argsort(~in_use)]])
    count = n_starts + jnp.sum(in_use)

    def from_one(start: jax.Array) -> Peaks:
        form = jax.value_and_grad(lambda point: domain.form(point / extent, coef))
        point, value = ascend(form, start * extent, 0 * extent, extent, negligible, _MOST_STEPS)
        return Peaks(jnp.where(point < extent, point / extent, 1), value)

    batch = n_devices() * max(1, min(CHUNK_ENTRIES // 32 // len(coef) ** 2, len(starts), 16))

    def from_batch(turn: jax.Array, found: Peaks) -> Peaks:
        chosen = jnp.minimum(turn * batch + jnp.arange(batch), count - 1)
        new = jax.vmap(from_one)(spread_over_devices(starts[chosen]))
        return jax.tree.map(lambda old, part: old.at[chosen].set(part), found, new)

    nothing = Peaks(starts, jnp.full(len(starts), -jnp.inf, starts.dtype))
    positions, values = lax.fori_loop(0, -(-count // batch), from_batch, nothing)
    broken = jnp.any(jnp.isnan(screened)) | jnp.any(values == jnp.inf)
    return Peaks(positions, jnp.where(broken, jnp.nan, values))


class Goal(NamedTuple):
    """In units of c'G c: the kept kernels' value, the tolerance, and the gap of the last round."""

    level: jax.Array
    slack: jax.Array
    expected: jax.Array


def climb_past(
    goal: Goal,
    domain: Domain,
    coef: jax.Array,
    key: jax.Array,
    n_starts: int,
    kept: jax.Array,
    in_use: jax.Array,
) -> Peaks:
    """`climb`, repeated from new points until some value passes the goal or the tries run out.

    Near the optimum the kept kernels own the widest hills, and a higher peak may draw only one
    start in twenty. So finding none takes far more evidence than finding one. The first try is
    rough, and the second climbs from the kept kernels again.
    """

    def again(state: tuple[jax.Array, Peaks]) -> tuple[jax.Array, Peaks]:
        turn, old = state
        precision = jnp.maximum(goal.slack / 100, (turn == 0) * goal.expected / 1000)

        def negligible(value: jax.Array) -> jax.Array:
            """Only a climb that ends near the level of the kept kernels needs to be precise."""
            return jnp.maximum(precision, jnp.abs(value - goal.level) / 1000)

        fresh = jax.random.fold_in(key, turn)
        new = climb(domain, coef, fresh, n_starts, negligible, kept, in_use & (turn <= 1))
        return turn + 1, select(jnp.max(new.values) <= jnp.max(old.values), old, new)

    def unfinished(state: tuple[jax.Array, Peaks]) -> jax.Array:
        turn, peaks = state
        return (turn < _MOST_CLIMBS) & (jnp.max(peaks.values) <= goal.level + goal.slack)

    positions = jnp.zeros((n_starts + len(kept), kept.shape[1]), kept.dtype)
    nothing = Peaks(positions, positions[:, 0] - jnp.inf)
    return lax.while_loop(unfinished, again, (jnp.zeros((), jnp.int32), nothing))[1]


def _screened(key: jax.Array, count: int, size: int, dtype: jnp.dtype) -> jax.Array:
    """Randomly shifted Sobol points, in groups: (groups, points of a group, size).

    Most peaks lie on the cube's faces, and in many dimensions nearly all of its inside is alike.
    So the groups take turns: points pushed out to the faces, points with only a few coordinates
    above their lower bounds, plain points, and in many dimensions points near the diagonal.
    """
    from scipy.stats import qmc

    dimensions = min(size + 1, qmc.Sobol.MAXDIM)
    sobol = qmc.Sobol(dimensions, scramble=False).random_base2((count - 1).bit_length())[:count]
    sobol = jnp.asarray(sobol, dtype)[:, jnp.arange(size + 1) % dimensions]
    draws = jax.random.uniform(key, (count + 1, size + 1), dtype)
    points = ((sobol + draws[0]) % 1).reshape(-1, _SCREENED_PER_START, size + 1)
    level, plain = points[..., :1], points[..., 1:]
    raised = draws[1:, 1:].reshape(plain.shape)
    few = raised <= jnp.maximum(min(2.5 / size, 0.5), jnp.min(raised, axis=-1, keepdims=True))
    sparse, faces = jnp.where(few, root(plain), 0), jnp.clip(2 * plain - 0.7, 0, 1)
    dense = level * (0.8 + 0.2 * plain) if size > _FEW_DIMENSIONS else plain
    turn = (jnp.arange(len(points)) % 8)[:, None, None]
    return jnp.select([turn % 4 == 1, turn % 4 == 2, turn == 3], [dense, sparse, sparse], faces)
