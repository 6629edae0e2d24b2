"""What the recovery experiments share: batches of noiseless trials, their scores and figures."""

import argparse
import math
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
import numpy as np
from matplotlib.axes import Axes

import ltk_jax as ltk
from benchmarks import harness
from benchmarks.sparse import unit_designs

GAMMA = 1e-8
RECOVERED = 1e-6  # the largest ||beta - truth||^2 / ||truth||^2 that counts as exact
FIGURES = Path(__file__).parents[1] / "docs" / "figures"

# From stacks of X and y to each trial's beta, and whether its solver converged.
Method = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]


@jax.jit
def _fit_trials(X, y, constraint):
    def fit(trial):
        return ltk.fit_sparse(*trial, GAMMA, constraint)

    fits = jax.lax.map(fit, (X, y), batch_size=math.gcd(len(X), 20))
    return fits.coef, fits.converged


def penalised_by(constraint: ltk.constraints.Constraint, heights: Sequence[int]) -> Method:
    """`vmap` over 20 trials at a time. Rows of zeros change no fit, and let sizes share code."""

    def method(X: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        spare = (0, min(height for height in heights if height >= X.shape[1]) - X.shape[1])
        X, y = np.pad(X, [(0, 0), spare, (0, 0)]), np.pad(y, [(0, 0), spare])
        return jax.device_get(_fit_trials(X, y, constraint))

    return method


def score(method: Method, truths: np.ndarray, sizes: Sequence[int]) -> dict[str, list]:
    """At each m: the mean error, and how many trials were exact or did not converge.

    Every method meets the same designs. `truths` is (trials, n).
    """
    scores: dict[str, list] = {"error": [], "recovered": [], "unconverged": []}
    for m in sizes:
        X = unit_designs(len(truths), m, truths.shape[1], seed=m)
        beta, converged = method(X, np.einsum("tmn,tn->tm", X, truths))
        errors = np.sum((beta - truths) ** 2, axis=1)
        scores["error"].append(float(errors.mean()))
        scores["recovered"].append(int(np.sum(errors <= RECOVERED * np.sum(truths**2, axis=1))))
        scores["unconverged"].append(int(np.sum(~converged)))
    return scores


def losses(scores: dict[str, dict], sizes: Sequence[int], trials: int) -> list[str]:
    """Each m at which the first method has a larger mean error than another, and is not exact."""
    (name, ours), *rivals = scores.items()
    return [
        f"m = {m}: {name} {ours['error'][i]:.4g}, {rival} {theirs['error'][i]:.4g}"
        for rival, theirs in rivals
        for i, m in enumerate(sizes)
        if ours["error"][i] > 1.001 * theirs["error"][i] and ours["recovered"][i] < trials
    ]


def report(title: str, scores: dict[str, dict], sizes: Sequence[int], trials: int) -> None:
    print(f"{title}: mean error (exact trials of {trials}) at m = {', '.join(map(str, sizes))}")
    for name, found in scores.items():
        cells = (
            f"{e:8.3g} ({n:3})" for e, n in zip(found["error"], found["recovered"], strict=True)
        )
        print(f"  {name:26}", *cells, f"unconverged: {sum(found['unconverged'])}")
    for loss in losses(scores, sizes, trials):
        print(f"  loses at {loss}")


def draw_errors(panel: Axes, scores: dict[str, dict], sizes: Sequence[int]) -> None:
    """The mean errors against m. The legend counts any fits that did not converge."""
    for (name, found), marker in zip(scores.items(), "os^v", strict=False):
        failed = sum(found["unconverged"])
        label = f"{name} ({failed} not converged)" if failed else name
        panel.plot(sizes, found["error"], marker=marker, markersize=4, label=label)
    panel.set(xlabel="rows m", ylabel="mean ‖β - truth‖²")
    panel.spines[["top", "right"]].set_visible(False)
    panel.legend(fontsize=8, frameon=False)


def parse_options(module: str, description: str, names: Sequence[str], trials: int):
    """The command line of an experiment that has the parts `names`. It also turns float64 on."""
    parser = argparse.ArgumentParser(f"python -m benchmarks.{module}", description=description)
    parser.add_argument("names", nargs="*", help=f"any of {' '.join(names)}; default: all")
    parser.add_argument("--trials", type=int, default=trials)
    parser.add_argument("--output", type=Path, default=harness.RESULTS, help="folder for the JSON")
    parser.add_argument("--figures", type=Path, default=FIGURES, help="folder for the pictures")
    options = parser.parse_args()
    if set(options.names) - set(names) or options.trials < 1:
        parser.error(f"choose from {' '.join(names)}, with at least one trial")
    options.names = options.names or list(names)
    options.figures.mkdir(parents=True, exist_ok=True)
    jax.config.update("jax_enable_x64", True)
    return options
