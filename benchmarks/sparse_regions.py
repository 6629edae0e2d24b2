"""Recovering one to four connected regions of +-1, on a line and on an image, with Contiguous."""

import math
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from benchmarks import harness, sparse_trials
from ltk_jax import constraints as sets

SIZES = (42, 60, 80, 100, 120)


class Scene(NamedTuple):
    """A grid, the regions' shapes for each count of them, and the one budget that serves all."""

    shape: tuple[int, ...]
    regions: list[list[tuple[int, ...]]]
    budget: float


# Each budget is the border of the four regions, so it is too generous for fewer.
SCENES = {
    "line": Scene((200,), [[(40,)], [(20,)] * 2, [(14,), (13,), (13,)], [(10,)] * 4], 8.0),
    "image": Scene((20, 20), [[(6, 6)], [(3, 6)] * 2, [(3, 4)] * 3, [(3, 3)] * 4], 48.0),
}


def scatter(shape: tuple[int, ...], regions: list, rng: np.random.Generator) -> np.ndarray:
    """Random signs on boxes of these shapes, placed at random so that no two touch."""
    support = np.zeros(shape, bool)
    for sides in regions:
        while True:
            corner = rng.integers(np.subtract(shape, sides) + 1)
            if not support[tuple(map(slice, np.maximum(corner - 1, 0), corner + sides + 1))].any():
                break
        support[tuple(map(slice, corner, corner + sides))] = True
    return (support * rng.choice([-1.0, 1.0], shape)).ravel()


def draw(scene: Scene, examples: list[np.ndarray], scores: list[dict]) -> Figure:
    figure = Figure(figsize=(11, 4.4), layout="constrained")
    above, below = figure.subplots(2, len(scores), height_ratios=(1, 2), sharey="row")
    for count, (top, bottom, truth, found) in enumerate(
        zip(above, below, examples, scores, strict=True), 1
    ):
        if len(scene.shape) == 1:
            top.bar(np.arange(len(truth)), truth, width=1, color="0.4")
        else:
            top.imshow(truth.reshape(scene.shape), cmap="RdBu", vmin=-1.3, vmax=1.3)
        top.set(title=f"{count} region{'s' * (count > 1)}", xticks=[], yticks=[])
        sparse_trials.draw_errors(bottom, found, SIZES)
        bottom.label_outer()
    return figure


def main() -> None:
    options = sparse_trials.parse_options("sparse_regions", __doc__, list(SCENES), 10)
    for name in options.names:
        scene, rng, examples, scores = SCENES[name], np.random.default_rng(0), [], []
        rivals = {
            "Contiguous": sets.Contiguous(sets.grid_edges(scene.shape), scene.budget),
            "Lasso": sets.Orthant(),
        }
        for regions in scene.regions:
            truths = np.stack([scatter(scene.shape, regions, rng) for _ in range(options.trials)])
            found = {
                key: sparse_trials.score(
                    sparse_trials.penalised_by(each, SIZES[-1:]), truths, SIZES
                )
                for key, each in rivals.items()
            }
            title = f"{len(regions)} of {math.prod(regions[-1])} on the {name}"
            sparse_trials.report(title, found, SIZES, options.trials)
            examples.append(truths[0])
            scores.append(found)
        draw(scene, examples, scores).savefig(options.figures / f"regions-{name}.png", dpi=90)
        results = {"trials": options.trials, "m": SIZES, "by_number_of_regions": scores}
        harness.write(options.output / f"regions-{name}.json", results)


if __name__ == "__main__":
    main()
