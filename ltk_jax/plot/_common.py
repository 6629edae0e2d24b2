"""What the plots share: axes, literal text, and reading a result or an estimator alike."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import MaxNLocator

# Text properties under which a dollar sign or an underscore is just that.
LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}
_MOST_TICKS = 60


def axes(ax: Axes | None, size: tuple[float, float] | None = None) -> Axes:
    return pyplot.subplots(figsize=size, layout="constrained")[1] if ax is None else ax


def is_estimator(model: Any) -> bool:
    return hasattr(model, "get_params")


def result_of(model: Any, field: str, wanted: str) -> Any:
    """The result that `model` is or holds, which must have `field` and be one of `wanted`."""
    if hasattr(model, "steps"):
        raise ValueError("This is a Pipeline: pass its last step, as in pipeline[-1].")
    if is_estimator(model) and not hasattr(model, "result_"):
        raise ValueError(f"This {type(model).__name__} holds no fit of ltk_jax. Call fit first.")
    result = model.result_ if is_estimator(model) else model
    if not hasattr(result, field):
        raise ValueError(f"This plot needs {wanted}, not a {type(model).__name__}.")
    if result is model and np.ndim(result.n_iter):
        raise ValueError("This result is a batch of fits: pick one with jax.tree.map.")
    return result


def as_names(names: Iterable[Any] | None, count: int) -> list[str]:
    """By default, the positions."""
    found = [str(name) for name in (range(count) if names is None else names)]
    if len(found) != count:
        raise ValueError(f"names has {len(found)} entries, but there are {count} things to name.")
    return found


def named_weights(model: Any, names: Iterable[Any] | None) -> tuple[np.ndarray, list[str]]:
    """A model's lambda, its mean over any targets, or the diagonal of its D."""
    if hasattr(model, "weights_"):
        values = np.atleast_2d(model.weights_).mean(axis=0)
        names = model.weight_names_ if names is None else names
    else:
        field = "_kernel" if hasattr(model, "_kernel") else "weights"
        found = getattr(result_of(model, field, "a fit that learns weights"), field)
        values = np.atleast_2d(found.diagonal() if field == "_kernel" else found).mean(axis=0)
    return values, as_names(names, len(values))


def name_ticks(axis: Axis, names: list[str] | None, **properties: Any) -> None:
    """A tick for each name if they fit, and otherwise whole positions."""
    if names is not None and len(names) <= _MOST_TICKS:
        properties["fontsize"] = "medium" if len(names) <= 20 else "x-small"
        axis.set_ticks(range(len(names)), names, **LITERAL, **properties)
    else:
        axis.set_major_locator(MaxNLocator(integer=True))


def legend(ax: Axes, handles: list[Any], names: list[str]) -> None:
    """Names are set afterwards, since matplotlib drops those that start with an underscore."""
    texts = ax.legend(handles, ["name"] * len(names), fontsize="small").get_texts()
    for text, name in zip(texts, names, strict=True):
        text.set(text=name, **LITERAL)


def largest_as_bars(values: np.ndarray, labels: list[str], top: int, ax: Axes | None) -> Axes:
    """Up to `top` of the values that are not zero, from the top down."""
    if top < 1:
        raise ValueError(f"top must be at least 1, not {top}.")
    shown = np.argsort(-values, kind="stable")[: min(int(np.count_nonzero(values)), top)]
    return named_bars(values[shown], [labels[j] for j in shown], ax)


def named_bars(values: np.ndarray, labels: list[str], ax: Axes | None, **style: Any) -> Axes:
    longest = max(map(len, labels), default=0)
    ax = axes(ax, (5 + 0.08 * longest, 1.2 + 0.28 * max(len(labels), 3)))
    ax.barh(range(len(labels)), values, **style)
    ax.set_yticks(range(len(labels)), labels, **LITERAL)
    ax.yaxis.set_inverted(True)
    return ax
