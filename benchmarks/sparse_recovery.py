"""The talk's experiments 1 to 4: recovering 100 structured coefficients from noiseless rows."""

from functools import partial

import cvxpy as cp
import numpy as np
from matplotlib.figure import Figure

from benchmarks import harness, sparse_trials
from benchmarks.sparse_trials import Method
from ltk_jax import constraints as sets

N, SIZES = 100, (12, 15, 18, 20, 25, 50, 75, 100)
_ours = partial(sparse_trials.penalised_by, heights=(25, 100))
_TENS = np.arange(N) // 10
_ROOTS = {1: [-5], 2: [-6, 2], 3: [-6.5, 0, 1.5], 4: [-6.5, 2.5, -1, 0]}


def nested_groups(X: np.ndarray, y: np.ndarray, step: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """The hierarchical Group Lasso as gamma goes to 0, with a group for every `step`-th tail.

    It minimises sum_j ||beta[j:]|| subject to X beta = y. Each tail's norm is stated through the
    next one's, which keeps the programme sparse.
    """
    design, targets = cp.Parameter(X.shape[1:]), cp.Parameter(y.shape[1:])
    beta, tails = cp.Variable(X.shape[2]), cp.Variable(X.shape[2] // step)
    heads, later = cp.reshape(beta, (step, -1), order="F"), cp.hstack([tails[1:], 0])
    rules = [cp.SOC(tails, cp.vstack([heads, later])), design @ beta == targets]
    programme, betas, converged = cp.Problem(cp.Minimize(cp.sum(tails)), rules), [], []
    for design.value, targets.value in zip(X, y, strict=True):
        programme.solve(cp.CLARABEL, max_threads=1)
        betas.append(beta.value)
        converged.append(programme.status == cp.OPTIMAL)
    return np.stack(betas), np.array(converged)


def silhouette(k: int) -> np.ndarray:
    """The positive part of a polynomial of degree k, scaled to a maximum of 10."""
    values = (-1) ** k * np.polyval(np.poly(_ROOTS[k]), -6.95 + 0.1 * np.arange(N))
    return 10 * np.maximum(values, 0) / values.max()


def one_in_each_group(trials: int) -> np.ndarray:
    """30, ..., 25, each at a random place in one of the first six groups of ten."""
    truths = np.zeros((trials, N))
    places = 10 * np.arange(6) + np.random.default_rng(0).integers(10, size=(trials, 6))
    np.put_along_axis(truths, places, np.arange(30.0, 24, -1), axis=1)
    return truths


def experiments(trials: int) -> dict[str, tuple[str, np.ndarray, dict[str, Method]]]:
    """Each one's title, true coefficients and methods, the structured penalty first."""
    plain = {"wedge": _ours(sets.Wedge()), "Lasso": _ours(sets.Orthant())}
    ordered = plain | {"hierarchical Group Lasso": nested_groups}
    grouped = {
        "composite wedge": _ours(sets.Groups(_TENS, sets.Wedge(), norm=1)),
        "Lasso": plain["Lasso"],
        "Group Lasso": _ours(sets.Groups(_TENS)),
        "hierarchical Group Lasso": partial(nested_groups, step=10),
    }
    found = {
        "1": ("Experiment 1: decreasing", np.maximum(10.0 - np.arange(N), 0), ordered),
        "2": ("Experiment 2: two regions", silhouette(3), ordered),
        "3": ("Experiment 3: one in each of six groups", one_in_each_group(trials), grouped),
    }
    for k in _ROOTS:
        methods = {f"{k}-wedge": _ours(sets.KWedge(k, (-1) ** k))} | plain
        found[f"4-{k}"] = (f"Experiment 4: degree {k}", silhouette(k), methods)
    return found


def draw(title: str, truth: np.ndarray, scores: dict[str, dict]) -> Figure:
    figure = Figure(figsize=(8, 2.9), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=(2, 3))
    left.bar(np.arange(N), truth, width=1, color="0.5")
    left.set(xlabel="coordinate", ylabel="true coefficient")
    left.spines[["top", "right"]].set_visible(False)
    sparse_trials.draw_errors(right, scores, SIZES)
    right.set_xscale("log")
    right.set_xticks(SIZES, map(str, SIZES), fontsize=7)
    right.minorticks_off()
    figure.suptitle(title, fontsize=11)
    return figure


def main() -> None:
    options = sparse_trials.parse_options("sparse_recovery", __doc__, list(experiments(1)), 200)
    for name in options.names:
        title, truth, methods = experiments(options.trials)[name]
        truths = np.broadcast_to(truth, (options.trials, N))
        scores = {key: sparse_trials.score(fit, truths, SIZES) for key, fit in methods.items()}
        sparse_trials.report(title, scores, SIZES, options.trials)
        draw(title, truths[0], scores).savefig(options.figures / f"recovery-{name}.png", dpi=90)
        results = {"title": title, "trials": options.trials, "m": SIZES, "methods": scores}
        harness.write(options.output / f"recovery-{name}.json", results, ["cvxpy", "clarabel"])


if __name__ == "__main__":
    main()
