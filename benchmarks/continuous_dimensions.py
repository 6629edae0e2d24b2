"""The continuous method with many rates: three inputs among fifty, and MNIST by patches."""

import argparse
from pathlib import Path

import jax
import numpy as np

import ltk_jax as ltk
from benchmarks import continuous, harness
from benchmarks.continuous_speed import TOL, measure
from benchmarks.continuous_table import TEST_ROWS
from ltk_jax.kernels import GaussianFamily

RELEVANT, NOISE, GAMMA = (3, 17, 41), 0.1, 0.1


def three_of_fifty(seed: int, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Uniform inputs, and a noisy target in which no input has a linear effect."""
    rng = np.random.default_rng(seed)
    X = rng.uniform(-1, 1, size=(rows, 50))
    a, b, c = X[:, RELEVANT].T
    return X, 2 * b * np.sin(3 * a) + b**2 + np.cos(3 * c) + NOISE * rng.normal(size=rows)


def select_inputs(X: jax.Array, y: jax.Array) -> ltk.ContinuousResult:
    family = GaussianFamily.from_data(X, "columns")
    return ltk.fit_continuous(family, X, y, GAMMA, fit_intercept=True)


def synthetic(seed: int) -> dict:
    (X, y), (new, truth) = three_of_fifty(seed, 300), three_of_fifty(1000, 2000)
    figures, result = measure(select_inputs, X, y, repeats=1)
    one_rate = ltk.fit_continuous(GaussianFamily.from_data(X), X, y, GAMMA, fit_intercept=True)
    rates = np.asarray(result.weights @ result.params)

    def share_of_variance(fit: ltk.ContinuousResult) -> float:
        return float(np.mean((fit.predict(new) - truth) ** 2) / np.var(truth))

    return figures | {
        "seed": seed,
        "error": share_of_variance(result),
        "error_with_one_rate": share_of_variance(one_rate),
        "error_from_noise": NOISE**2 / np.var(truth),
        "least_relevant_rate": rates[list(RELEVANT)].min(),
        "largest_other_rate": np.delete(rates, RELEVANT).max(),
    }


def mnist(parameters: int, rounds: int) -> dict:
    """Odd against even, on the talk's widest range, with one rate for each patch."""
    problem = continuous.mnist(parameters=parameters)

    def fit(family: GaussianFamily, X: jax.Array, y: jax.Array) -> ltk.ContinuousResult:
        return ltk.fit_continuous(family, X, y, problem.gamma, tol=TOL, max_iter=rounds)

    figures, result = measure(fit, problem.family(), problem.X, problem.y, repeats=1)
    X, y = continuous.images("odd-even", "test", TEST_ROWS)
    error = continuous.error_percent(result.predict(X), y)
    return figures | {"parameters": parameters, "max_iter": rounds, "error": error}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=("synthetic", "mnist"))
    parser.add_argument("cases", type=int, nargs="+", help="seeds, or square numbers of patches")
    parser.add_argument("--rounds", type=int, default=50, help="max_iter on MNIST")
    parser.add_argument("--output", type=Path, default=harness.RESULTS, help="folder for the JSON")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    for case in options.cases:
        figures = mnist(case, options.rounds) if options.study == "mnist" else synthetic(case)
        print(figures, flush=True)
        harness.write(options.output / f"continuous-{options.study}-{case}.json", figures)


if __name__ == "__main__":
    main()
