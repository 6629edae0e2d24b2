"""The talk's MNIST table: test errors of the continuous method and of three grids."""

import argparse
from pathlib import Path

import jax
import numpy as np

import ltk_jax as ltk
from benchmarks import continuous, harness

TEST_ROWS = 1000
# For each task and range: the continuous method, then the 5 x 5 and 10 x 10 grids.
PUBLISHED = {
    "odd-even": ((5.8, 15.8, 11.2), (5.8, 10.1, 6.2), (5.8, 6.8, 5.8)),
    "3 vs. 8": ((2.7, 6.5, 5.1), (2.5, 4.6, 2.5), (2.6, 3.5, 2.5)),
    "4 vs. 7": ((1.8, 3.9, 2.9), (1.7, 2.7, 2.0), (1.8, 2.0, 1.8)),
}
GRIDS = {"5 x 5": (np.linspace, 5), "10 x 10": (np.linspace, 10), "log 5 x 5": (np.geomspace, 5)}


def cells(task: str, widths: tuple[float, float], test_rows: int = TEST_ROWS) -> dict[str, dict]:
    """Each method's fit on one task and range."""
    problem = continuous.mnist(task, widths)
    X, y = continuous.images(task, "test", test_rows)

    def summary(result: ltk.Result, predictions: jax.Array, params: np.ndarray) -> dict:
        weights = np.asarray(result.weights)
        return {
            "error": continuous.error_percent(predictions, y),
            "objective": float(result.objective),
            "gap": float(result.gap),
            "certified": bool(result.certified),
            "widths": (np.asarray(params)[weights > 0] ** -0.5).round().tolist(),
            "weights": weights[weights > 0].round(4).tolist(),
        }

    result = ltk.fit_continuous(problem.family(), problem.X, problem.y, problem.gamma)
    found = {"continuous": summary(result, result.predict(X), result.params)}
    train, test = (continuous.distances(problem, rows) for rows in (problem.X, X))
    for name, (spacing, side) in GRIDS.items():
        rates = continuous.grid(spacing(*widths, side))
        result = ltk.fit_mkl(np.exp(-np.tensordot(rates, train, 1)), problem.y, problem.gamma)
        found[name] = summary(
            result, continuous.combined(test, rates, result.weights, result.coef), rates
        )
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--test-rows", type=int, default=TEST_ROWS)
    parser.add_argument("--output", type=Path, default=harness.RESULTS, help="folder for the JSON")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)

    print(f"| Task | Widths | Continuous | {' | '.join(GRIDS)} |\n{'|---' * 6}|")
    rows = []
    for task, published in PUBLISHED.items():
        for widths, talk in zip(continuous.RANGES, published, strict=True):
            found = cells(task, widths, options.test_rows)
            *errors, logarithmic = (cell["error"] for cell in found.values())
            pairs = [f"{ours:.1f} ({theirs})" for ours, theirs in zip(errors, talk, strict=True)]
            label = f"| {task} | {widths[0]:,} to {widths[1]:,} |"
            print(label, " | ".join(pairs), f"| {logarithmic:.1f} |", flush=True)
            rows.append({"task": task, "widths": widths, "published": talk, "methods": found})
    results = {"test_rows": options.test_rows, "rows": rows}
    harness.write(options.output / "continuous-table.json", results)


if __name__ == "__main__":
    main()
