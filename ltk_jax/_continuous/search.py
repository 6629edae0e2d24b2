"""Which kernels of a family make c'G c largest."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ltk_jax._base.pytrees import select
from ltk_jax._continuous.certificate import bound_form, survey_form
from ltk_jax._continuous.forms import QuadraticForm, make_form
from ltk_jax._continuous.problem import Catalogue, Domain, ParameterBox
from ltk_jax._continuous.starts import best_samples, scattered
from ltk_jax._numerics.ascent import Ascent
from ltk_jax.kernels._family_grams import BlockGrams

_MOST_STEPS = 150
_MOST_TRIES = 16
_WIDEST_TRY = 8  # in multiples of n_starts, of which there is one for each parameter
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
    assert isinstance(domain.chart, ParameterBox)
    return _measured(domain, coef, survey_form(domain.grams.distances, domain.chart, coef, PEAKS))


def prove(domain: Domain, coef: jax.Array, width: int, slack: jax.Array) -> tuple[Peaks, jax.Array]:
    """The highest peaks, and a bound over the whole box. `width` is the number of columns."""
    assert isinstance(domain.grams, BlockGrams)
    assert isinstance(domain.chart, ParameterBox)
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
    form: QuadraticForm,
    starts: jax.Array,
    wanted: jax.Array,
    negligible: Callable[[jax.Array], jax.Array],
) -> Peaks:
    """Ascend from the `wanted` starts. One that is NaN stands for a kernel that was not finite."""
    extent = domain.chart.extent

    def value_and_slope(point: jax.Array) -> tuple[jax.Array, jax.Array]:
        value, slope = form.value_and_slope(point / extent)
        return value, slope / extent

    ascent = Ascent(value_and_slope, 0 * extent, extent, negligible, _MOST_STEPS)
    points = starts[jnp.argsort(~wanted)] * extent
    ends, values = ascent.from_many(points, jnp.sum(wanted), form.lanes)
    broken = jnp.any(jnp.isnan(starts)) | jnp.any(values == jnp.inf)
    return Peaks(jnp.where(ends < extent, ends / extent, 1), jnp.where(broken, jnp.nan, values))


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
    start in a hundred. So finding none takes far more evidence than finding one. The first try is
    small and rough, and the second climbs from the kept kernels again.
    """
    form, n_scattered = make_form(domain, coef), n_starts * (min(kept.shape[1], _WIDEST_TRY) - 1)

    def again(state: tuple[jax.Array, Peaks]) -> tuple[jax.Array, Peaks]:
        turn, old = state
        precision = jnp.maximum(goal.slack / 100, (turn == 0) * goal.expected / 1000)

        def negligible(value: jax.Array) -> jax.Array:
            """Only a climb that ends near the level of the kept kernels needs to be precise."""
            return jnp.maximum(precision, jnp.abs(value - goal.level) / 1000)

        keys = jax.random.split(jax.random.fold_in(key, turn))
        starts = (
            best_samples(form, keys[0], n_starts, kept[0]),
            kept,
            scattered(keys[1], n_scattered, kept, in_use),
        )
        wanted = jnp.ones(n_starts, bool), in_use & (turn <= 1), jnp.full(n_scattered, turn > 0)
        new = climb(domain, form, jnp.concatenate(starts), jnp.concatenate(wanted), negligible)
        return turn + 1, select(jnp.max(new.values) <= jnp.max(old.values), old, new)

    def unfinished(state: tuple[jax.Array, Peaks]) -> jax.Array:
        turn, peaks = state
        return (turn < _MOST_TRIES) & (jnp.max(peaks.values) <= goal.level + goal.slack)

    positions = jnp.zeros((n_starts + len(kept) + n_scattered, kept.shape[1]), kept.dtype)
    nothing = Peaks(positions, positions[:, 0] - jnp.inf)
    return lax.while_loop(unfinished, again, (jnp.zeros((), jnp.int32), nothing))[1]
