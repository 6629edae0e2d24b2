"""A proven bound on c'G(omega) c over a box of one or two rates.

The form is interpolated on tiles of the box, and the bound is the interpolant's maximum plus the
errors of interpolation and rounding. docs/continuous-certificate.md gives the proof.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax

from ltk_jax._continuous.forms import pairs_of_rows
from ltk_jax._continuous.problem import ParameterBox
from ltk_jax._numerics import chebyshev

_MOST_PANELS = 16  # along each axis
_PAIRS_AT_ONCE = 2048
_SURVEY_NODES = 16


def bound_form(
    distances: jax.Array,
    box: ParameterBox,
    coef: jax.Array,
    width: int,
    slack: jax.Array,
    count: int,
) -> tuple[jax.Array, jax.Array]:
    """The positions of `count` high points, the highest first, and a bound on the form everywhere.

    `distances` (P, m, m) are sums over at most `width` columns, and c is (m, k). The bound aims to
    be within `slack` of the maximum.
    """
    axes, (m, k), dtype = len(distances), coef.shape, coef.dtype
    eps, tiny = jnp.finfo(dtype).eps, jnp.finfo(dtype).tiny

    # Where |Im t| <= pi / (2 bend), no rate has a real part below -shift.
    shift = jnp.maximum(box.scale - box.lower, 0) + 2 * eps * (box.scale + box.lower)
    growth = jnp.exp(sum(rate * block for rate, block in zip(shift, distances, strict=True)))
    sizes = jnp.abs(coef)
    size = 1.01 * jnp.vdot(sizes, jnp.where(jnp.eye(m, dtype=bool), 0, growth) @ sizes)
    diagonal = jnp.sum(jnp.sum(coef**2, axis=1))

    lebesgue = chebyshev.LEBESGUE
    shifts = _shifts_at_once(m)
    additions = m * shifts + math.ceil(m // 2 / shifts) + k
    per_term = additions / 2 + 16 * jnp.sum(2 + box.bend)
    rounding = eps * size * (lebesgue**axes * per_term + width + 8 + 8 * jnp.sum(box.bend))
    rounding += eps * (m + k + 4) * diagonal + jnp.any(coef != 0) * tiny * 100 * k * m**2
    rounding += size * width * jnp.sum(box.upper * tiny)
    # The first-order terms above stand for the whole error only while they are small.
    rounding = jnp.where(eps * (2 * m + per_term + width) < 0.01, 1.02 * rounding, jnp.inf)

    slack = jnp.maximum(slack, rounding / 4)
    wanted = jnp.maximum(slack / (4 * size), eps) / (1 + lebesgue)
    panels = jnp.ceil(chebyshev.strip_needed(wanted) * box.bend / (jnp.pi / 2))
    panels = jnp.clip(jnp.nan_to_num(panels), 1, _MOST_PANELS)
    errors = chebyshev.interpolation_error(jnp.pi / 2 * panels / box.bend)
    interpolation = size * (jnp.max(errors) + (axes - 1) * lebesgue * jnp.min(errors))

    nodes = jnp.asarray(chebyshev.nodes(chebyshev.NODES), dtype)[:, None]
    Found = tuple[jax.Array, jax.Array, jax.Array]

    def add_tile(index: jax.Array, found: Found) -> Found:
        positions, heights, bound = found
        corner = jnp.stack([index % panels[0], index // panels[0]])[:axes].astype(dtype)
        rates = box.lower + box.scale * jnp.expm1(box.bend * ((corner + nodes) / panels))
        series, miss = chebyshev.interpolate(_off_diagonal_forms(distances, rates.T, coef))
        top = chebyshev.maximum(series, slack / 4, heights[0])
        points, values = chebyshev.peaks(series, count)
        points = (corner + jnp.concatenate([top.point[None], points])[:, :axes]) / panels
        heights, best = lax.top_k(jnp.concatenate([top.value[None], values, heights]), count)
        bound = jnp.maximum(bound, top.bound + lebesgue**axes * miss)
        return jnp.concatenate([points, positions])[best], heights, bound

    nothing = jnp.full(count, -jnp.inf, dtype)
    positions, heights, bound = lax.fori_loop(
        0,
        jnp.prod(panels).astype(jnp.int32),
        add_tile,
        (jnp.zeros((count, axes), dtype), nothing, nothing[0]),
    )
    positions = jnp.where(jnp.isfinite(heights)[:, None], positions, positions[0])
    return positions, diagonal + bound + (interpolation + rounding + 4 * eps * jnp.abs(bound))


def survey_form(distances: jax.Array, box: ParameterBox, coef: jax.Array, count: int) -> jax.Array:
    """The positions of `count` peaks of a coarse interpolant, which proves nothing."""
    nodes = jnp.asarray(chebyshev.nodes(_SURVEY_NODES), coef.dtype)[:, None]
    series, _ = chebyshev.interpolate(_off_diagonal_forms(distances, box.params(nodes).T, coef))
    points, heights = chebyshev.peaks(series, count)
    return jnp.where(jnp.isfinite(heights)[:, None], points, points[0])[:, : len(distances)]


def _shifts_at_once(m: int) -> int:
    """Few enough that the sums stay short, and so their rounding small."""
    return max(1, min(_PAIRS_AT_ONCE // m, m // 128))


def _off_diagonal_forms(distances: jax.Array, rates: jax.Array, coef: jax.Array) -> jax.Array:
    """The sum over i != j of c_i c_j G_ij, at every combination of the rates (P, nodes)."""
    m, shifts = len(coef), _shifts_at_once(len(coef))

    def add(turn: jax.Array, total: jax.Array) -> jax.Array:
        apart, products = lax.optimization_barrier(pairs_of_rows(distances, coef, turn, shifts))
        # With the pairs on the last axis, a CPU takes several at once.
        terms = jnp.exp(-rates[0][:, None] * apart[0]) * products
        if len(rates) == 1:
            return total + jnp.sum(terms, axis=1, keepdims=True)
        return total + terms @ jnp.exp(-rates[1][:, None] * apart[1]).T

    shape = (rates.shape[1], rates.shape[1] if len(rates) == 2 else 1)
    return lax.fori_loop(0, math.ceil(m // 2 / shifts), add, jnp.zeros(shape, coef.dtype))
