"""The function that the search over a family maximises."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.colors import BoundaryNorm

from ltk_jax._base.compiling import compiled
from ltk_jax.plot._common import LITERAL, Axes, axes, result_of

# The peaks are low hills on a high plateau, so the contours crowd toward the top.
_LEVELS = [0, 0.25, 0.5, 0.75, 0.9, 0.95, 0.97, 0.98, 0.99, 0.995, 0.998, 1]


@compiled()
def _forms(family: Any, X: jax.Array, coef: jax.Array, omegas: Any) -> jax.Array:
    grams = family._grams(X)
    return jax.lax.map(lambda omega: jnp.vdot(coef, grams(omega) @ coef), omegas)


def landscape(
    model: Any,
    parameters: Sequence[int] | None = None,
    *,
    resolution: int = 40,
    ax: Axes | None = None,
) -> Axes:
    """c'G(omega) c across the family, as a share of its value at the kernels that were kept.

    At the optimum the kept kernels sit on the peaks, all at 1, and nothing is higher. A marker's
    area shows its kernel's weight.

    Args:
        model: A result of `fit_continuous` on a family with bounds, or a continuous estimator.
        parameters: The positions in omega of the one or two parameters to vary; by default the
            first two. The others stay at the heaviest kernel's values.
        resolution: The number of points along each of two axes. A single axis has five times that.
    """
    result = result_of(model, "family", "a continuous fit")
    if not hasattr(result.family, "lower"):
        raise ValueError("A finite family has no landscape between its kernels: use plot.weights.")
    weights, lower, upper = map(
        np.asarray, (result.weights, result.family.lower, result.family.upper)
    )
    kept, weights = np.asarray(result.params)[weights > 0], weights[weights > 0]
    free = np.flatnonzero(lower < upper).tolist()
    chosen = free[:2] if parameters is None else np.ravel(parameters).tolist()
    if len(chosen) not in (1, 2) or len(set(chosen) & set(free)) != len(chosen) or resolution < 2:
        raise ValueError(
            f"parameters must be one or two of {free}, the positions in omega that can vary, and "
            "resolution must be at least 2."
        )
    count = resolution if len(chosen) == 2 else 5 * resolution
    grids = [
        (np.geomspace if lower[j] > 0 else np.linspace)(lower[j], upper[j], count) for j in chosen
    ]
    omegas = np.tile(kept[0], (count ** len(chosen), 1))
    omegas[:, chosen] = list(itertools.product(*grids))
    with jax.enable_x64(result.coef.dtype == np.float64):
        forms = np.asarray(
            _forms(result.family, result._rows, result.coef, np.vstack([kept, omegas]))
        )
    shares = forms / ((weights @ forms[: len(kept)]) or 1)
    at_kept, shares = shares[: len(kept)], shares[len(kept) :]

    ax = axes(ax)
    names = getattr(model, "param_names_", [f"omega[{j}]" for j in range(len(lower))])
    height = "c'G(ω)c, relative to the kept kernels"
    style: dict[str, Any]
    if len(chosen) == 1:
        ax.plot(grids[0], shares)
        ax.set_ylabel(height)
        places = kept[:, chosen[0]], at_kept
    else:
        style = {"levels": _LEVELS, "norm": BoundaryNorm(_LEVELS, 256), "extend": "max"}
        contours = ax.contourf(*grids, shares.reshape(count, count).T, **style)
        ax.figure.colorbar(contours, ax=ax, label=height, ticks=_LEVELS, format="%g")
        places = kept[:, chosen[0]], kept[:, chosen[1]]
    for j, axis, set_scale in zip(
        chosen, (ax.xaxis, ax.yaxis), (ax.set_xscale, ax.set_yscale), strict=False
    ):
        set_scale("log" if lower[j] > 0 else "linear")
        axis.set_label_text(names[j], **LITERAL)
    style = {"color": "C3", "edgecolors": "white", "clip_on": False, "zorder": 3}
    ax.scatter(*places, s=20 + 200 * weights, **style)
    ax.set_title(f"{len(kept)} kept")
    return ax
