"""Draw c'G c over the box of widths on MNIST, before and after the fit."""

import argparse
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np

import ltk_jax as ltk
from benchmarks import continuous

FIGURE = Path(__file__).parents[1] / "docs" / "figures" / "continuous-landscape.png"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=FIGURE)
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)

    problem = continuous.mnist()
    apart, widths = continuous.distances(problem, problem.X), np.geomspace(*problem.widths, 150)
    result = ltk.fit_continuous(problem.family(), problem.X, problem.y, problem.gamma)
    middle = np.full((1, 2), 1 / np.prod(problem.widths))
    kernel = np.exp(-np.tensordot(middle[0], apart, 1))
    first = np.linalg.solve(kernel + problem.gamma * np.eye(len(kernel)), problem.y)
    panels = {
        "One kernel, in the middle of the box": (first, middle),
        "The optimum: kept kernels tie for the top": (
            result.coef,
            result.params[result.weights > 0],
        ),
    }

    figure, axes = plt.subplots(1, 2, figsize=(9, 4), sharey=True, layout="constrained")
    for axis, (title, (c, rates)) in zip(axes, panels.items(), strict=True):
        forms = continuous.scanned_forms(apart, np.asarray(c), widths**-2.0)
        levels = [0, 0.2, 0.4, 0.6, 0.8, 0.9, 0.95, 0.98, 0.995, 1]
        colours = plt.get_cmap("viridis")(np.linspace(0, 1, len(levels) - 1))
        filled = axis.contourf(widths, widths, forms.T / forms.max(), levels, colors=colours)
        axis.plot(*(np.asarray(rates).T ** -0.5), "o", color="red", mec="white", clip_on=False)
        axis.set(title=title, xscale="log", yscale="log", xlabel="width on the left half")
    axes[0].set_ylabel("width on the right half")
    figure.colorbar(filled, ax=axes, label="c'G c, as a share of its maximum")
    figure.savefig(options.output, dpi=90)


if __name__ == "__main__":
    main()
