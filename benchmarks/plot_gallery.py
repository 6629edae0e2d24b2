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
    wine = estimators.MKLClassifier().fit(X, y)
    plot.importances(wine).figure.savefig(FIGURES / "importances.png", dpi=80)

    figure, grid = pyplot.subplots(5, 2, figsize=(12, 18), layout="constrained")
    panels = iter(grid.flat)

    def draw(function, subject, data: str, *more, **options) -> None:
        function(subject, *more, **options, ax=next(panels)).set_title(
            f"{function.__name__}: {data}"
        )

    draw(plot.effect, wine, "wine", X, "proline", target=0)
    draw(plot.weight_image, estimators.MKLClassifier(views="columns").fit(X, y), "wine")
    X, y = datasets.load_diabetes(return_X_y=True, as_frame=True)
    high = estimators.MKLClassifier().fit(X[::2], y[::2] > 140)
    draw(plot.calibration, high, "diabetes, above the median", X[1::2], y[1::2] > 140, n_bins=6)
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
    tasks = estimators.MultiTaskRegressor(1.0).fit(X / 16, np.eye(10)[y])
    draw(plot.spectrum, tasks, "a task for each digit")
    draw(plot.relatedness, tasks, "the same fit")
    figure.savefig(FIGURES / "plots.png", dpi=70)


if __name__ == "__main__":
    main()
