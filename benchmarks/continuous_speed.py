"""The continuous method on MNIST against a fine grid, and its cost as the rows grow."""

import argparse
import statistics
import time
from collections.abc import Callable
from pathlib import Path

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


def on_grid(problem: continuous.Problem, side: int, repeats: int, tol: float) -> dict:
    """Build a logarithmic grid the quickest way, as products of 2 * side factors, and fit it."""
    widths, blocks = np.geomspace(*problem.widths, side), np.array(problem.blocks)

    def factors(half: jax.Array) -> jax.Array:
        norms = jnp.sum(half**2, axis=1)
        apart = norms[:, None] + norms - 2 * half @ half.T
        return jnp.exp(-apart / widths[:, None, None] ** 2)

    def fit(X: jax.Array, y: jax.Array, tol: jax.Array) -> ltk.MKLResult:
        halves = [factors(X[:, blocks == block]) for block in (0, 1)]
        left, right = jax.lax.optimization_barrier(halves)
        grams = (right[:, None] * left).reshape(side**2, len(y), len(y))
        return ltk.fit_mkl(jax.lax.optimization_barrier(grams), y, problem.gamma, tol=tol)

    figures, result = measure(fit, problem.X, problem.y, tol, repeats=repeats)
    gap = continuous.gap(problem, continuous.grid(widths), result.weights, result.coef)
    return figures | {"gap_over_box": gap}


def against_grid(side: int, repeats: int) -> list[dict]:
    problem, rows = continuous.mnist(), []
    for tol in (TOL, 1e-6):
        figures, result = ours(problem, repeats, tol=tol)
        gap = continuous.gap(problem, result.params, result.weights, result.coef)
        grid = on_grid(problem, side, repeats, tol)
        ratio = grid["seconds"] / figures["seconds"]
        figures |= {"gap_over_box": gap}
        rows.append({"tol": tol, "side": side, "ours": figures, "grid": grid, "ratio": ratio})
        print(rows[-1], flush=True)
    return rows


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
