"""Time and memory of the task fits for 1,000 and 10,000 tasks of 20 rows and 30 columns."""

import argparse
import resource
import statistics
import sys
import time
from functools import partial
from pathlib import Path

import jax
import numpy as np

import ltk_jax as ltk
from benchmarks import harness

_PAIR = partial(ltk.fit_task_mixture, task_kernels=ltk.tasks.CommonAndIndependent())
# Each case's fit, and whether the first task has half of all the rows.
CASES = {
    "features": (ltk.fit_task_features, False),
    "skewed": (ltk.fit_task_features, True),
    "talk": (ltk.fit_task_mixture, False),
    "pair": (_PAIR, False),
    "clusters": (partial(ltk.fit_task_clusters, n_clusters=4), False),
}


def measure(name: str, n_tasks: int) -> dict:
    """Workload H's kind of data, around a common vector. Call it through `in_fresh_process`."""
    jax.config.update("jax_enable_x64", True)
    (fit, skewed), rng, m = CASES[name], np.random.default_rng(0), 20 * n_tasks
    task = np.arange(m) // 20 * (np.arange(m) % 2 if skewed else 1)
    features = rng.normal(size=(3, 30))
    coef, X = (1 + rng.normal(size=(n_tasks, 3))) @ features, rng.normal(size=(m, 30))
    y = np.einsum("md,md->m", X, coef[task]) + rng.normal(size=m)
    X, y, times = jax.device_put(X), jax.device_put(y), []
    for _ in range(4):
        start = time.perf_counter()
        result = jax.block_until_ready(fit(X, y, task, 1.0))
        times.append(time.perf_counter() - start)
    unit = 1 if sys.platform == "darwin" else 1024
    return {
        "first_call_seconds": times[0],
        "seconds": statistics.median(times[1:]),
        "process_peak_bytes": unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
        "n_iter": int(result.n_iter),
        "gap": float(result.gap),
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.multitask_scaling", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {' '.join(CASES)}; default: all")
    parser.add_argument("--output", type=Path, default=harness.RESULTS, help="folder for the JSON")
    options = parser.parse_args()
    if not set(options.names) <= set(CASES):
        parser.error(f"choose from {' '.join(CASES)}")
    for name in options.names or CASES:
        runs = {str(n): harness.in_fresh_process(measure, name, n) for n in (1000, 10_000)}
        growth = runs["10000"]["seconds"] / runs["1000"]["seconds"]
        print(f"{name}: {growth:.1f} times the time. {runs}", flush=True)
        harness.write(options.output / f"tasks-{name}-scaling.json", runs | {"growth": growth})


if __name__ == "__main__":
    main()
