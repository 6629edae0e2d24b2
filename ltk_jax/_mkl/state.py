"""What one iteration of the solver hands to the next."""

from typing import NamedTuple

import jax

from ltk_jax._base.pytrees import pytree
from ltk_jax._mkl.pairs import Point
from ltk_jax._mkl.probe import Probe, Solution
from ltk_jax.operators._stored import DenseGram


class Anchor(NamedTuple):
    """Where the last step began, and the objective above which that step counts as too long."""

    point: Point
    free: jax.Array
    ceiling: jax.Array


@pytree
class State:
    point: Point
    probe: Probe
    landed: jax.Array  # whether the probe is on the boundary, rather than at the point
    giving_up: jax.Array  # whether the probe is the last
    gram: DenseGram | None
    stale: jax.Array  # whether `gram` is still that of the probe before
    free: jax.Array  # the working set; empty during stage 1
    protected: jax.Array  # kernels that came back, and so may not leave again
    anchor: Anchor | None  # only the square loss's probes tell the true E
    fallback: Probe  # the interior point with the least gap
    gap: jax.Array  # relative, over the working set
    least_gap: jax.Array  # absolute, since the objective may itself be falling fast
    last_gap: jax.Array  # absolute too
    last_bound: jax.Array
    idle: jax.Array
    landing_gap: jax.Array
    scan_gap: jax.Array
    jitter: jax.Array
    solution: Solution
    done: jax.Array


class Reading(NamedTuple):
    """What the evaluation of a probe shows. `gap` is relative to `scale`."""

    found: Solution
    x: jax.Array
    images: jax.Array
    error: jax.Array  # the rounding to allow for in each prediction
    scanned: jax.Array
    factored: jax.Array
    gap: jax.Array
    weight_gap: jax.Array
    distance: jax.Array  # to the optimum; unlike the gap, it does not saturate for priced weights
    scale: jax.Array
    rescale: jax.Array  # a factor for priced weights that start at the wrong scale
