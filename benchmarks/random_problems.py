"""Time every family of fits and estimators on problems drawn at random, against the quickest peer.

    python -m benchmarks.random_problems [FAMILIES] [--seed 0] [--each 4] [--cpu-time]

Both sides take NumPy arrays in float64, and have been called once. A fit's peer runs at the loosest
tolerance at which its objective is within 1e-6 of ours. It needs celer and skglm.
"""

import argparse
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from scipy.stats import gmean

from benchmarks import harness
from benchmarks.random_draws import FAMILIES, HELD_OUT, Estimators, Fits

ACCURACY = 1e-6
Clock = Callable[[], float]


def seconds(run: Callable[[], Any], clock: Clock) -> float:
    """The median of five calls, or of as many as begin within half a second."""
    times: list[float] = []
    while len(times) < 5 and sum(times) < 0.5:
        start = clock()
        jax.block_until_ready(run())
        times.append(clock() - start)
    return float(np.median(times))


def compare_fits(drawn: Fits, clock: Clock) -> dict[str, Any]:
    best, peers = drawn.objective(drawn.ours()), {}
    for name, solve in drawn.peers.items():
        for tol in 10.0 ** -np.arange(2, 11):
            excess = drawn.objective(solve(tol)) / best - 1
            if np.min(excess) < -2 * ACCURACY:
                raise AssertionError(f"{name} found a lower objective on {drawn.title}.")
            if np.max(excess) <= ACCURACY:
                peers[name] = seconds(lambda solve=solve, tol=tol: solve(tol), clock)
                break
    return {"ours": seconds(drawn.ours, clock), "peers": peers}


def compare_estimators(drawn: Estimators, clock: Clock) -> dict[str, Any]:
    """The error is the mean squared one, or the share of wrong labels."""
    X, y, found = drawn.X[:-HELD_OUT], drawn.y[:-HELD_OUT], []
    for model in drawn.ours.set_params(progress=False), drawn.peer:
        guesses = model.fit(X, y).predict(drawn.X[-HELD_OUT:])
        error = np.mean((guesses - 1.0 * drawn.y[-HELD_OUT:]) ** 2)
        found.append((seconds(lambda model=model: model.fit(X, y).predict(X[:1]), clock), error))
    (ours, our_error), (theirs, their_error) = found
    return {"ours": ours, "peers": {"sklearn": theirs}, "error_ratio": our_error / their_error}


def measure(family: str, seed: int, each: int, clock: Clock) -> dict[str, Any]:
    """A ratio is the quickest peer's time over ours. A draw that no peer solves has none."""
    rows = []
    for place, (kind, draw) in enumerate(FAMILIES[family].items()):
        for turn in range(each):
            drawn = draw(np.random.default_rng([seed, list(FAMILIES).index(family), place, turn]))
            row = (compare_fits if isinstance(drawn, Fits) else compare_estimators)(drawn, clock)
            ratio = min(row["peers"].values()) / row["ours"] if row["peers"] else None
            rows.append({"kind": kind, "title": drawn.title, "ratio": ratio} | row)
            print(
                f"{ratio or np.nan:7.2f} {1e3 * row['ours']:9.1f} ms  {kind}, {drawn.title}",
                flush=True,
            )
    ratios = [row["ratio"] for row in rows if row["ratio"]]
    summary = {"geometric_mean": gmean(ratios), "worst": min(ratios), "best": max(ratios)}
    if errors := [row["error_ratio"] for row in rows if "error_ratio" in row]:
        summary |= {"error_ratio": gmean(errors), "worst_error_ratio": max(errors)}
    print(family, ", ".join(f"{name} {value:.3g}" for name, value in summary.items()), flush=True)
    return {"seed": seed, "clock": clock.__name__, **summary, "draws": rows}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.random_problems", description=__doc__
    )
    parser.add_argument("families", nargs="*", help=f"any of {' '.join(FAMILIES)}; default: all")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--each", type=int, default=4, help="draws of each kind")
    parser.add_argument("--output", type=Path, default=harness.RESULTS, help="folder for the JSON")
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is busy")
    options = parser.parse_args()
    clock = time.process_time if options.cpu_time else time.perf_counter
    if not set(options.families) <= set(FAMILIES) or options.each < 1:
        parser.error(f"choose from {' '.join(FAMILIES)}, with at least one draw of each kind")
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore")  # Peers warn at the tolerances that are too tight for them.
    for family in options.families or FAMILIES:
        found = measure(family, options.seed, options.each, clock)
        harness.write(options.output / f"random-{family}.json", found, ("celer", "skglm"))


if __name__ == "__main__":
    main()
