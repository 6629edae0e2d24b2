"""The computer survey and School: test errors beside both baselines, and the survey's two plots.

Every gamma is chosen by cross-validation on training rows.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path

import jax
import numpy as np
from matplotlib.figure import Figure

import ltk_jax as ltk
from benchmarks import harness, multitask
from ltk_jax import datasets

Rows = tuple[np.ndarray, np.ndarray, np.ndarray]
# (X, y, task, gamma, sample_weight) -> W
Method = Callable[..., np.ndarray]

N_FOLDS = 4
GAMMAS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100)
GROUP_SIZES = (1, 3, 10, 30, 90, 180)


def independent(X, y, task, gamma, weight) -> np.ndarray:
    """A ridge regression for each task."""
    ridge, coef = gamma * np.eye(X.shape[1]), []
    for own in task == np.arange(task.max() + 1)[:, None]:
        weighted = X[own].T * weight[own]
        coef.append(np.linalg.solve(weighted @ X[own] + ridge, weighted @ y[own]))
    return np.array(coef)


def pooled(X, y, task, gamma, weight) -> np.ndarray:
    """One ridge regression for all tasks."""
    return independent(X, y, 0 * task, gamma, weight).repeat(task.max() + 1, axis=0)


def mixture(X, y, task, gamma, weight) -> np.ndarray:
    pair = ltk.tasks.CommonAndIndependent()
    result = ltk.fit_task_mixture(X, y, task, gamma, task_kernels=pair, sample_weight=weight)
    return np.asarray(result.coef)


def shared_features(X, y, task, gamma, weight, group_size: int | None = None) -> np.ndarray:
    """With a `group_size`, so many consecutive tasks at a time are learned apart from the rest."""
    size, coef = group_size or task.max() + 1, []
    for own in task // size == np.arange(task.max() // size + 1)[:, None]:
        rows = X[own], y[own], task[own] % size
        coef.append(ltk.fit_task_features(*rows, gamma, sample_weight=weight[own]).coef)
    return np.vstack(coef)


METHODS: dict[str, Method] = {
    "independent": independent,
    "pooled": pooled,
    "common and independent": mixture,
    "shared features": shared_features,
}


def squared_errors(coef: np.ndarray, rows: Rows) -> np.ndarray:
    X, y, task = rows
    return (y - np.sum(X * coef[task], axis=1)) ** 2


def task_means(values: np.ndarray, task: np.ndarray) -> np.ndarray:
    return np.bincount(task, values) / np.bincount(task)


def tuned(method: Method, train: Rows) -> tuple[np.ndarray, float]:
    """W and its gamma. Every fold takes a random quarter of each task's rows."""
    task = train[2]
    order = np.lexsort((np.random.default_rng(0).random(len(task)), task))
    held_out = np.argsort(order) % N_FOLDS == np.arange(N_FOLDS)[:, None]
    losses = [
        sum(squared_errors(method(*train, gamma, 1.0 * ~fold), train) @ fold for fold in held_out)
        for gamma in GAMMAS
    ]
    gamma = GAMMAS[np.argmin(losses)]
    return method(*train, gamma, np.ones(len(task))), gamma


def survey_score(method: Method) -> dict[str, float]:
    """The test RMSE of each person, averaged."""
    test, (coef, gamma) = datasets.load_survey("test"), tuned(method, multitask.survey_rows())
    errors = np.sqrt(task_means(squared_errors(coef, test), test[2]))
    return {"rmse": errors.mean(), "gamma": gamma}


def school_score(method: Method, partition: int) -> dict[str, float]:
    """The percentage of the test variance explained: in all, and within schools."""
    coef, gamma = tuned(method, datasets.load_school("train", partition))
    _, y, task = test = datasets.load_school("test", partition)
    errors, spread = squared_errors(coef, test), (y - task_means(y, task)[task]) ** 2
    within = task_means(errors, task).mean() / task_means(spread, task).mean()
    return {
        "total": 100 * (1 - errors.mean() / y.var()),
        "within": 100 * (1 - within),
        "gamma": gamma,
    }


def survey() -> dict:
    scores = {name: survey_score(method) for name, method in METHODS.items()}
    by_size = {n: survey_score(partial(shared_features, group_size=n)) for n in GROUP_SIZES}
    result = ltk.fit_task_features(*multitask.survey_rows(), scores["shared features"]["gamma"])
    return {
        "scores": scores,
        "by_number_of_tasks": by_size,
        "eigenvalues": result.importances.tolist(),
        "first_feature": result.features[0].tolist(),
    }


def school() -> dict:
    report = {}
    for name, method in METHODS.items():
        scores = [school_score(method, partition) for partition in range(10)]
        report[name] = {"gammas": [score["gamma"] for score in scores]}
        for measure in ("total", "within"):
            values = [score[measure] for score in scores]
            report[name][measure] = {"mean": np.mean(values), "deviation": np.std(values, ddof=1)}
    return {"scores": report}


def draw(report: dict) -> Figure:
    figure = Figure(figsize=(8, 3), layout="constrained")
    left, right = figure.subplots(1, 2)
    sizes, scores = zip(*report["by_number_of_tasks"].items(), strict=True)
    left.semilogx(sizes, [score["rmse"] for score in scores], "o-", label="shared features")
    for name, style in (("independent", "--"), ("pooled", ":")):
        left.axhline(report["scores"][name]["rmse"], color="grey", linestyle=style, label=name)
    left.set(xlabel="tasks learned together", ylabel="test RMSE")
    left.set_xticks(sizes, map(str, sizes))
    left.minorticks_off()
    left.legend(frameon=False, loc="center right")
    right.bar(1 + np.arange(len(report["eigenvalues"])), report["eigenvalues"])
    right.set(xlabel="shared feature", ylabel="eigenvalue of D")
    for panel in (left, right):
        panel.spines[["top", "right"]].set_visible(False)
    return figure


def main() -> None:
    picture = Path(__file__).parents[1] / "docs" / "figures" / "survey.png"
    parser = argparse.ArgumentParser(
        "python -m benchmarks.multitask_experiments", description=__doc__
    )
    parser.add_argument("name", choices=["survey", "school"])
    parser.add_argument("--output", type=Path, default=harness.RESULTS, help="folder for the JSON")
    parser.add_argument("--picture", type=Path, default=picture, help="file for the survey's plots")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    report = survey() if options.name == "survey" else school()
    for name, score in report["scores"].items():
        print(f"{name}: {score}")
    harness.write(options.output / f"{options.name}-experiment.json", report)
    if options.name == "survey":
        options.picture.parent.mkdir(parents=True, exist_ok=True)
        draw(report).savefig(options.picture, dpi=100)
        print(f"Wrote {options.picture}")


if __name__ == "__main__":
    main()
