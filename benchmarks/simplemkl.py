"""Table 1 of SimpleMKL (Rakotomamonjy, Bach, Canu and Grandvalet, JMLR 2008).

The hinge loss with an intercept, C = 100, random 70/30 splits, standardised inputs and unit-trace
kernels. The paper stops at a gap of 0.01; these fits go on to 1e-6.
"""

import argparse
from pathlib import Path
from typing import Any

import jax
import numpy as np
from tqdm import trange

import ltk_jax as ltk
from benchmarks import harness, mkl
from ltk_jax import datasets
from ltk_jax.kernels import Gaussian, Polynomial, make_bank

# Each loader, with the paper's mean accuracy in per cent and its mean number of kernels kept.
PUBLISHED = {
    "Liver": (datasets.load_liver, 65.9, 11.2),
    "Pima": (datasets.load_pima, 76.5, 14.7),
    "Ionosphere": (datasets.load_ionosphere, 91.5, 23.6),
    "Wpbc": (datasets.load_wpbc, 76.7, 15.8),
    "Sonar": (datasets.load_sonar, 80.6, 36.7),
}


def protocol_bank(X: np.ndarray) -> ltk.kernels.Bank:
    """Ten Gaussians and three polynomials, on all the variables and on each alone."""
    kernels = [Gaussian(1 / (2 * mkl.SIMPLEMKL_WIDTHS**2)), Polynomial(mkl.SIMPLEMKL_DEGREES)]
    return make_bank(X, kernels, views="all+columns", normalize="trace")


def run(name: str, splits: int) -> dict[str, Any]:
    """One row of the table."""
    load, published_accuracy, published_kept = PUBLISHED[name]
    X, y = load()
    accuracies, kept, gaps = [], [], []
    for seed in trange(splits, desc=name, leave=False, disable=None):
        X_train, y_train, X_test, y_test = mkl.split(X, y, seed)
        bank = protocol_bank(X_train)
        grams, gamma = bank.grams(), mkl.SIMPLEMKL_GAMMA
        fit = ltk.fit_mkl(grams, y_train, gamma, loss=ltk.losses.Hinge(), fit_intercept=True)
        accuracies.append(100 * np.mean(np.sign(fit.predict(bank.grams(X_test))) == y_test))
        kept.append(np.count_nonzero(fit.weights))
        gaps.append(mkl.gap(mkl.Problem(np.asarray(grams), y_train, gamma, hinge=True), fit))
    return {
        "kernels": len(bank.names),
        "splits": splits,
        "accuracy": float(np.mean(accuracies)),
        "accuracy_std": float(np.std(accuracies)),
        "published_accuracy": published_accuracy,
        "kept": float(np.mean(kept)),
        "published_kept": published_kept,
        "largest_gap": float(np.max(gaps)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.simplemkl", description=__doc__)
    parser.add_argument("--splits", type=int, default=20)
    parser.add_argument("--output", type=Path, default=harness.RESULTS, help="folder for the JSON")
    options = parser.parse_args()
    if options.splits < 1:
        parser.error("--splits must be at least 1")
    jax.config.update("jax_enable_x64", True)

    line = (
        "{kernels} kernels, accuracy {accuracy:.1f} +- {accuracy_std:.1f} (published "
        "{published_accuracy}), kept {kept:.1f} (published {published_kept}), "
        "largest gap {largest_gap:.1e}"
    )
    rows = {}
    for name in PUBLISHED:
        rows[name] = run(name, options.splits)
        print(f"{name}: {line.format(**rows[name])}", flush=True)
    harness.write(options.output / "simplemkl.json", {"data": rows})


if __name__ == "__main__":
    main()
