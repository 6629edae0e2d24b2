"""Draw what each set favours: a noisy vector of that shape, its prox, and the Lasso's."""

import argparse
from pathlib import Path

import jax
import numpy as np
from matplotlib.figure import Figure

from ltk_jax import constraints as sets
from ltk_jax import penalty

N, NOISE, GAMMA = 60, 0.4, 0.55


def examples() -> dict[str, tuple[sets.Constraint, np.ndarray]]:
    """Each title, with a set and the sizes of a vector that suits it."""
    j = np.arange(N)
    branch = np.isin(j, [0, 1, 3, 4, 7, 8, 9, 10, 15, 16, 17, 18])
    hierarchy = sets.anova_edges(10)
    among_first_four = np.bincount(hierarchy[:, 1], hierarchy[:, 0] < 4) == 2
    one_each = np.zeros(N)
    one_each[[4, 12, 27]] = 3, 2, 1.2
    return {
        "Orthant: a few, anywhere": (sets.Orthant(), 2.5 * np.isin(j, [7, 19, 33, 52])),
        "Box: sizes within bounds, no zeros": (sets.Box(1.0, 2.0), np.full(N, 1.5)),
        "Wedge: shrinking, then zero": (sets.Wedge(), np.maximum(2.5 - j / 10, 0)),
        "Tree (binary, level by level): a branch": (sets.Tree((j - 1) // 2), 1.5 * branch),
        "DAG (ANOVA): 4 effects and their pairs": (
            sets.DAG(hierarchy),
            2.0 * (np.arange(55) < 4) + 1.2 * among_first_four,
        ),
        "KWedge(2): both ends": (sets.KWedge(2), np.maximum(((j - 30) / 17) ** 2 - 0.7, 0)),
        "Contiguous: a few runs": (
            sets.Contiguous(sets.chain_edges(N), 3.0),
            1.3 * ((abs(j - 14) < 6) | (abs(j - 42) < 5)),
        ),
        "Groups: whole groups": (sets.Groups(j // 6), 1.5 * np.isin(j // 6, [2, 7])),
        "Groups(Wedge, norm=1): a few, early": (sets.Groups(j // 10, sets.Wedge(), 1), one_each),
    }


def draw() -> Figure:
    figure, rng = Figure(figsize=(11, 7), layout="constrained"), np.random.default_rng(0)
    panels = figure.subplots(3, 3, sharex=True, sharey=True)
    for panel, (title, (constraint, truth)) in zip(panels.flat, examples().items(), strict=True):
        v, j = truth + NOISE * rng.normal(size=len(truth)), np.arange(len(truth))
        shares_weights = isinstance(constraint, sets.Groups) and constraint.norm == 2
        fit = penalty.prox(v, constraint, gamma=GAMMA * (np.sqrt(6) if shares_weights else 1))
        lasso = np.asarray(penalty.prox(v, sets.Orthant(), gamma=GAMMA))
        panel.fill_between(j, truth, step="mid", color="0.88", label="truth")
        panel.plot(j, v, ".", color="0.45", markersize=3, label="noisy input")
        panel.bar(j, fit, color="tab:blue", width=0.7, label="prox with this set")
        panel.plot(j[lasso != 0], lasso[lasso != 0], "x", color="tab:orange", ms=4, label="Lasso")
        panel.set_title(title, fontsize=10)
        panel.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("coordinate", fontsize=10)
    figure.supylabel("coefficient", fontsize=10)
    figure.legend(*panel.get_legend_handles_labels(), loc="outside upper center", ncols=4)
    return figure


def main() -> None:
    default = Path(__file__).parents[1] / "docs" / "figures" / "constraints.png"
    parser = argparse.ArgumentParser("python -m benchmarks.constraint_gallery", description=__doc__)
    parser.add_argument("--output", type=Path, default=default, help="the picture's file")
    output = parser.parse_args().output
    jax.config.update("jax_enable_x64", True)
    output.parent.mkdir(parents=True, exist_ok=True)
    draw().savefig(output, dpi=100)
    print(f"Wrote {output}")


if __name__ == "__main__":
    main()
