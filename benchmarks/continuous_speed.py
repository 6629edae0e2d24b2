"""The continuous method on MNIST against a fine grid, and its cost as the rows grow."""

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import ltk_jax as ltk
from benchmarks import continuous, harness

TOL = 1e-4


def measure(function: Callable, *arrays, repeats: int) -> tuple[dict, ltk.Result]:
    """Compile a fit, then time it. Memory is the working space that XLA reserves for it."""
    arrays = jax.block_until_ready(jax.device_put(arrays))
    program, times = jax.jit(function).lower(*arrays).compile(), []
    for _ in range(repeats):
        start = time.perf_counter()
        result = jax.block_until_ready(program(*arrays))
        times.append(time.perf_counter() - start)
    figures = {
        "seconds": statistics.median(times),
        "runs": repeats,
        "working_bytes": program.memory_analysis().temp_size_in_bytes,
        "objective": float(result.objective),
        "gap": float(result.gap),
        "certified": bool(result.certified),
        "status": ltk.Status(int(result.status)).name,
        "n_iter": int(result.n_iter),
        "kept": int(np.count_nonzero(result.weights)),
    }
    return figures, result


def ours(problem: continuous.Problem, repeats: int, tol: float) -> tuple[dict, ltk.Result]:
    """From the pixels to the answer, with its certificate if it has one."""

    def fit(family, X: jax.Array, y: jax.Array, gamma: jax.Array, tol: jax.Array) -> ltk.Result:
        return ltk.fit_continuous(family, X, y, gamma, tol=tol)

    return measure(fit, problem.family(), problem.X, problem.y, problem.gamma, tol, repeats=repeats)


class Answer(NamedTuple):
    """A mixture and its coefficients, under the names that `fit_continuous`'s result has."""

    params: jax.Array
    weights: jax.Array
    coef: jax.Array


@functools.partial(jax.jit, static_argnames="blocks")
def _fit_grid(X, y, gamma, tol, widths, blocks: tuple[int, ...]) -> ltk.MKLResult:
    """Build the grid the quickest way, as products of one factor for each half, and fit it."""

    def factors(half: jax.Array) -> jax.Array:
        norms = jnp.sum(half**2, axis=1)
        apart = norms[:, None] + norms - 2 * half @ half.T
        return jnp.exp(-apart / widths[:, None, None] ** 2)

    halves = [factors(X[:, np.array(blocks) == block]) for block in (0, 1)]
    left, right = jax.lax.optimization_barrier(halves)
    grams = (right[:, None] * left).reshape(len(widths) ** 2, len(y), len(y))
    return ltk.fit_mkl(jax.lax.optimization_barrier(grams), y, gamma, tol=tol)


def solve_on_grid(problem: continuous.Problem, tol: float, side: int) -> Answer:
    """`fit_mkl` on a logarithmic grid."""
    widths = np.geomspace(*problem.widths, side)
    result = _fit_grid(problem.X, problem.y, problem.gamma, tol, widths, problem.blocks)
    return Answer(continuous.grid(widths), result.weights, result.coef)


def against_grid(side: int, repeats: int) -> list[dict]:
    problem = continuous.mnist()
    figures, result = ours(problem, repeats, tol=TOL)
    figures["gap_over_box"] = continuous.gap(problem, result.params, result.weights, result.coef)

    widths = np.geomspace(*problem.widths, side)
    fit = functools.partial(_fit_grid, blocks=problem.blocks)
    grid, result = measure(fit, problem.X, problem.y, problem.gamma, TOL, widths, repeats=repeats)
    params = continuous.grid(widths)
    grid["gap_over_box"] = continuous.gap(problem, params, result.weights, result.coef)
    ratio = grid["seconds"] / figures["seconds"]
    row = {"tol": TOL, "side": side, "ours": figures, "grid": grid, "ratio": ratio}
    print(row)
    return [row]


def as_rows_grow(counts: list[int], repeats: int) -> list[dict]:
    rows = []
    for count in counts:
        rows.append({"rows": count} | ours(continuous.mnist(rows=count), repeats, tol=TOL)[0])
        print(rows[-1], flush=True)
    return rows


def first_call() -> list[dict]:
    jax.config.update("jax_enable_compilation_cache", False)
    problem, start = continuous.mnist(), time.perf_counter()
    ltk.fit_continuous(problem.family(), problem.X, problem.y, problem.gamma, tol=TOL)
    seconds = time.perf_counter() - start
    print(f"First call, with compilation: {seconds:.1f} s")
    return [{"seconds": seconds}]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=("grid", "rows", "first-call"))
    parser.add_argument("--side", type=int, default=40, help="the grid takes 2 side^2 MB")
    parser.add_argument("--rows", type=int, nargs="+", default=[250, 1000, 2500])
    parser.add_argument("--repeats", type=int, default=3, help="calls behind each median")
    parser.add_argument("--output", type=Path, default=harness.RESULTS, help="folder for the JSON")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    if options.study == "grid":
        name, rows = f"grid-{options.side}", against_grid(options.side, options.repeats)
    elif options.study == "rows":
        name, rows = "rows", as_rows_grow(options.rows, options.repeats)
    else:
        name, rows = "first-call", first_call()
    harness.write(options.output / f"continuous-{name}.json", {"runs": rows})


if __name__ == "__main__":
    main()
