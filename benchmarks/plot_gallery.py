"""Draw the manual's pictures of `ltk_jax.plot`, from the data that comes with scikit-learn."""

from pathlib import Path

import numpy as np
from matplotlib import pyplot
from sklearn import datasets

import ltk_jax as ltk
from ltk_jax import estimators, plot

FIGURES = Path(__file__).parents[1] / "docs" / "figures"


def main() -> None:
    X, y = datasets.load_wine(return_X_y=True, as_frame=True)
    mkl = estimators.MKLClassifier(views="columns").fit(X, y)
    plot.weights(mkl).figure.savefig(FIGURES / "weights.png", dpi=80)

    figure, grid = pyplot.subplots(4, 2, figsize=(12, 15), layout="constrained")
    panels = iter(grid.flat)

    def draw(function, subject, data: str) -> None:
        function(subject, ax=next(panels)).set_title(f"{function.__name__}: {data}")

    draw(plot.weight_image, mkl, "wine")
    X, y = datasets.load_diabetes(return_X_y=True, as_frame=True)
    lasso, alphas = estimators.StructuredSparseRegressor(), np.geomspace(2000, 2, 25)
    groups = ltk.constraints.Groups([0, 1, 2, 2, 3, 3, 3, 4, 4, 4])
    grouped = estimators.StructuredSparseRegressor(300, constraint=groups).fit(X, y)
    draw(plot.coefficients, grouped, "diabetes, in groups")
    draw(plot.path, ltk.tuning.path(lasso, alphas, X, y), "diabetes")
    draw(plot.cross_validation, ltk.tuning.cross_validate(lasso, alphas, X, y), "diabetes")

    X, y = (part[:256] for part in datasets.load_digits(return_X_y=True))
    halves = np.where(np.arange(64) % 8 < 4, "left half", "right half")
    continuous = estimators.ContinuousKernelClassifier(0.01, blocks=halves).fit(X, y % 2)
    draw(plot.landscape, continuous, "odd against even digits")
    draw(plot.convergence, continuous, "the same fit")
    tasks = estimators.MultiTaskRegressor().fit(X / 16, np.eye(10)[y])
    draw(plot.spectrum, tasks, "a task for each digit")
    draw(plot.relatedness, tasks, "the same fit")
    figure.savefig(FIGURES / "plots.png", dpi=70)


if __name__ == "__main__":
    main()
