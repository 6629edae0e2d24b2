"""Pictures of what a fit chose. This module needs matplotlib, the extra `plot`.

Each function takes a result or a fitted estimator, draws on `ax` or else on a new figure, and
returns the axes. Names are drawn as they are written, never as mathematics.
"""

try:
    import matplotlib  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "ltk_jax.plot needs matplotlib: run pip install matplotlib.", name=error.name
    ) from error

from ltk_jax.plot._explaining import calibration, effect, importances, seasons, view_gains
from ltk_jax.plot._landscape import landscape
from ltk_jax.plot._progress import convergence, cross_validation, path
from ltk_jax.plot._tasks import relatedness, spectrum
from ltk_jax.plot._weights import coefficients, weight_image, weights

__all__ = [
    "calibration",
    "coefficients",
    "convergence",
    "cross_validation",
    "effect",
    "importances",
    "landscape",
    "path",
    "relatedness",
    "seasons",
    "spectrum",
    "view_gains",
    "weight_image",
    "weights",
]
