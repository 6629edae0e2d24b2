"""How the prox of the wedge and of trees grows from 100,000 to 1,000,000 coordinates."""

import argparse
import statistics
import time
from pathlib import Path

import jax
import numpy as np

from benchmarks import harness
from ltk_jax import constraints, penalty

SIZES = (100_000, 1_000_000)


def inputs(n: int) -> dict[str, np.ndarray]:
    """Between them: no pooling, all pooling, the deepest stack and unpredictable branches."""
    falling = np.linspace(2, 1, n)
    return {
        "random": np.random.default_rng(0).normal(size=n),
        "falling": falling,
        "rising": falling[::-1].copy(),
        "falling, then a spike": np.append(falling[1:], n),
    }


def sets(n: int) -> dict[str, constraints.Constraint]:
    nodes = np.arange(n)
    earlier = np.append(-1, np.random.default_rng(0).integers(nodes[1:]))
    return {
        "wedge": constraints.Wedge(),
        "binary tree": constraints.Tree((nodes - 1) // 2),
        "random tree": constraints.Tree(earlier),
        "chain as a tree": constraints.Tree(nodes - 1),
    }


def seconds(v: np.ndarray, constraint: constraints.Constraint, repeats: int) -> float:
    """The median of `repeats` calls, after one that compiles."""
    on_device, times = jax.device_put(v), []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        penalty.prox(on_device, constraint, 0.5).block_until_ready()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.prox_scaling", description=__doc__)
    parser.add_argument("--output", type=Path, default=harness.RESULTS, help="folder for the JSON")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)

    times: dict[str, list[float]] = {}
    for n in SIZES:
        for name, constraint in sets(n).items():
            for kind, v in inputs(n).items():
                repeats = 15 if name == "wedge" else 3
                times.setdefault(f"{name}; {kind}", []).append(seconds(v, constraint, repeats))
    for label, (small, large) in times.items():
        print(f"{label:40} {1e3 * small:7.1f} ms {1e3 * large:7.1f} ms {large / small:5.1f} times")
    harness.write(options.output / "prox-scaling.json", {"sizes": SIZES, "seconds": times})


if __name__ == "__main__":
    main()
