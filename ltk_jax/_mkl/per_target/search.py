"""One eigendecomposition of a candidate scores every target at every gamma, and fits the best."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from ltk_jax._base.arrays import divide, listed
from ltk_jax._base.compiling import product
from ltk_jax._mkl.per_target.problem import Mixtures

_TILE = 256  # targets that are fitted at once


class Choice(NamedTuple):
    """For each target: its candidate, the place of its gamma, their log evidence, and u (m, k)."""

    candidate: jax.Array
    place: jax.Array
    log_evidence: jax.Array
    solution: jax.Array


class Spectra(NamedTuple):
    """For each candidate: its least eigenvalue, and 1 less each row's leverage, (C, m, g)."""

    least: jax.Array
    slack: jax.Array


def _solve_some(
    spectrum: tuple[jax.Array, jax.Array],
    gamma: jax.Array,
    chosen: jax.Array,
    rhs: jax.Array,
    solutions: jax.Array,
) -> jax.Array:
    """`solutions` (k, m), with the rows that are `chosen` replaced."""
    (values, vectors), (order, count), size = spectrum, listed(chosen), min(_TILE, len(rhs))

    def solve_tile(turn: jax.Array, solutions: jax.Array) -> jax.Array:
        some = order[jnp.minimum(turn * size + jnp.arange(size), count - 1)]
        rotated = product(rhs[some], vectors) / (jnp.maximum(values, 0) + gamma[some, None])
        return solutions.at[some].set(product(rotated, vectors.T))

    return lax.fori_loop(0, -(-count // size), solve_tile, solutions)


def _search(mixtures: Mixtures, gammas: jax.Array, white: jax.Array) -> tuple[Choice, Spectra]:
    (m, k), rhs = white.shape, white.T
    count = jnp.round(jnp.trace(mixtures.project(jnp.eye(m, dtype=white.dtype))))
    rough = rhs.astype(jnp.float32)  # A choice needs few digits.

    def visit(best: Choice, candidate: jax.Array) -> tuple[Choice, Spectra]:
        values, vectors = spectrum = mixtures.spectrum(candidate)
        ratios = jnp.maximum(values, 0)[:, None] / gammas[candidate]
        squares = product(rough, vectors.astype(rough.dtype)) ** 2
        residuals = product(squares, (1 / (1 + ratios)).astype(rough.dtype))
        logs = jnp.log(jnp.maximum(residuals, jnp.finfo(rough.dtype).tiny)).astype(white.dtype)
        evidence = -(count * logs + jnp.sum(jnp.log1p(ratios), axis=0)) / 2
        place, height = jnp.argmax(evidence, axis=1).astype(jnp.int32), jnp.max(evidence, axis=1)
        better = (height > best.log_evidence) | (candidate == 0)
        solution = _solve_some(spectrum, gammas[candidate, place], better, rhs, best.solution)
        pairs = zip((candidate, place, height), best[:3], strict=True)
        candidates, places, heights = (jnp.where(better, new, old) for new, old in pairs)
        spectra = Spectra(values[0], vectors**2 @ (1 / (1 + ratios)))
        return Choice(candidates, places, heights, solution), spectra

    first = jnp.zeros(k, jnp.int32)
    start = Choice(first, first, jnp.zeros(k, white.dtype), jnp.zeros_like(rhs))
    best, spectra = lax.scan(visit, start, jnp.arange(len(gammas), dtype=jnp.int32))
    return best._replace(solution=best.solution.T), spectra


def _solve(mixtures: Mixtures, candidate: jax.Array, gamma: jax.Array, rhs: jax.Array) -> Any:
    inside = mixtures.project(rhs)

    def visit(turn: jax.Array, solutions: jax.Array) -> jax.Array:
        return _solve_some(mixtures.spectrum(turn), gamma, candidate == turn, inside.T, solutions)

    found = lax.fori_loop(0, len(mixtures.weights), visit, jnp.zeros_like(rhs.T))
    return found.T + divide(rhs - inside, gamma), ()


def _by_shard(function: Callable[..., Any], shared: tuple, *arrays: jax.Array) -> Any:
    """`function(*shared, *arrays)`, of which each device of a mesh takes some of the targets.

    They are the last axis of `arrays` and of the first result. The second is the same everywhere.
    """
    meshes = jax.sharding.get_abstract_mesh(), jax.typeof(arrays[-1]).sharding.mesh
    mesh, k = max(meshes, key=lambda mesh: mesh.size), arrays[-1].shape[-1]
    if mesh.size <= 1 or mesh.manual_axes:
        return function(*shared, *arrays)

    def on_a_device(shared: tuple, parts: list[jax.Array]) -> Any:
        own, common = function(*shared, *(part.T for part in parts))
        return jax.tree.map(jnp.transpose, own), common

    split, whole = PartitionSpec(mesh.axis_names), PartitionSpec()
    specs: Any = {"in_specs": (whole, split), "out_specs": (split, whole), "check_vma": False}
    padded = [jnp.pad(x.T, [(0, -k % mesh.size)] + [(0, 0)] * (x.ndim - 1), "edge") for x in arrays]
    own, common = jax.shard_map(on_a_device, mesh=mesh, **specs)(shared, padded)
    return jax.tree.map(lambda x: x[:k].T, own), common


def search(mixtures: Mixtures, gammas: jax.Array, white: jax.Array) -> tuple[Choice, Spectra]:
    """For each candidate's gammas (C, g), and whitened targets (m, k) of about unit size."""
    return _by_shard(_search, (mixtures, gammas), white)


def solution(given: tuple[Mixtures, jax.Array, jax.Array, jax.Array]) -> jax.Array:
    """u as a function of the mixtures, and each target's candidate, gamma and whitened y."""
    mixtures, candidate, gamma, white = given

    def times(u: jax.Array) -> jax.Array:
        images = mixtures.counted(mixtures.grams) @ (mixtures.roots * mixtures.project(u))
        return (
            mixtures.whiten(jnp.sum(mixtures.weights[candidate].T[:, None] * images, 0)) + gamma * u
        )

    def solve(_: Any, rhs: jax.Array) -> jax.Array:
        return _by_shard(_solve, (mixtures,), candidate, gamma, rhs)[0]

    return lax.custom_linear_solve(times, white, solve, symmetric=True)
