"""Descent on a validation error, through the fits that it is made of."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from ltk_jax._base.compiling import compiled
from ltk_jax._base.inputs import as_count, as_float
from ltk_jax._base.progress import progress_bar
from ltk_jax.tuning._jobs import Error, is_estimator, make_job

# No step multiplies or divides a parameter by more than e to this power.
_LONGEST_STEP = 2.0
# The descent ends when this many evaluations in a row gain less than `tol`.
_PATIENCE = 4


@dataclasses.dataclass(frozen=True)
class Tuned:
    """What `tune` and `tune_estimator` return.

    Attributes:
        params: The parameters with the least error, in the structure that they were given in.
        error: That error.
        history: The error at each evaluation, starting with the initial parameters.
        best: From `tune_estimator`, the estimator with `params`, fitted on all the rows.
    """

    params: Any
    error: float
    history: np.ndarray
    best: Any = None


def tune(
    error: Callable[[Any], Any],
    params: Any,
    *,
    optimizer: Any = None,
    max_evaluations: int = 30,
    tol: float = 1e-4,
    progress: bool = True,
) -> Tuned:
    """Minimise `error(params)` by its gradient, over positive parameters.

    Steps are taken in the parameters' logarithms, so they stay positive and their units do not
    matter; one that starts at 0 stays there. The minimum found is a local one.

    Args:
        error: Gives one number from the parameters, and may call any fits to do so.
        params: The starting point: a number, an array, or a pytree of them, such as a dict.
        optimizer: An optax optimiser, such as `optax.adam(0.3)`, which is run for all of
            `max_evaluations`. By default L-BFGS, with each step halved until the error falls.
        max_evaluations: The most times to evaluate the error and its gradient.
        tol: L-BFGS stops once four evaluations have lowered the error by less than this share.
        progress: Whether to show a progress bar once the work has taken two seconds.

    >>> import ltk_jax as ltk
    >>> def error(gamma):
    ...     return (ltk.tuning.leave_one_out([[1, 1], [1, 1]], [2, 4], gamma)[0] - 1) ** 2
    >>> round(float(ltk.tuning.tune(error, 1.0).params), 2)
    3.0
    """
    max_evaluations = as_count(max_evaluations, "max_evaluations")
    start, unravel = ravel_pytree(jax.tree.map(lambda leaf: as_float(leaf, "params"), params))
    if not start.size or not np.all((start >= 0) & np.isfinite(start)):
        raise ValueError(
            "params must hold finite numbers, zero or more, since they are tuned in their "
            "logarithms. For parameters of either sign, use optax directly."
        )
    value_and_grad = jax.value_and_grad(lambda logs: error(unravel(start * jnp.exp(logs))))
    points: list[jax.Array] = []
    history: list[float] = []

    with progress_bar(max_evaluations, "Tuning", progress) as bar:

        def evaluate(logs: jax.Array) -> jax.Array:
            value, slope = value_and_grad(logs)
            points.append(logs)
            history.append(float(value) if np.isfinite(value + slope).all() else np.inf)
            bar.update()
            return slope

        def is_finished() -> bool:
            earlier = min(history[:-_PATIENCE], default=np.inf)
            is_flat = earlier - min(history) <= tol * abs(min(history))
            return len(history) >= max_evaluations or (optimizer is None and is_flat)

        logs = jnp.zeros_like(start)
        slope = evaluate(logs)
        if not np.isfinite(history[0]):
            raise ValueError("The error or its gradient is NaN or infinite at the initial params.")
        _descend(evaluate, history, is_finished, logs, slope, optimizer)
    best = int(np.argmin(history))
    return Tuned(unravel(start * jnp.exp(points[best])), history[best], np.array(history))


def _descend(
    evaluate: Callable[[jax.Array], jax.Array],
    history: list[float],
    is_finished: Callable[[], bool],
    logs: jax.Array,
    slope: jax.Array,
    optimizer: Any,
) -> None:
    """The line search is here rather than in optax, which would compile the fits into its loop."""
    import optax

    method = optax.lbfgs(linesearch=None) if optimizer is None else optimizer
    update = compiled()(method.update)
    state, value, is_fresh = method.init(logs), history[0], True
    while not is_finished() and np.any(slope):
        step, state = update(slope, state, logs)
        if optimizer is None and (is_fresh or not step @ slope < 0):
            if not is_fresh:  # The curvature that it has learned points uphill.
                state = update(slope, method.init(logs), logs)[1]
            step, is_fresh = -slope / jnp.linalg.norm(slope), False
        step *= jnp.minimum(1, _LONGEST_STEP / jnp.max(jnp.abs(step)))
        ceiling = value if optimizer is None else np.inf
        slope = evaluate(logs + step)
        while not history[-1] < ceiling and not is_finished():
            step /= 2
            slope = evaluate(logs + step)
        logs, value = logs + step, history[-1]


def tune_estimator(
    estimator: Any,
    X: Any,
    y: Any,
    *,
    sample_weight: Any = None,
    groups: Any = None,
    cv: Any = 3,
    error: Error | None = None,
    **options: Any,
) -> Tuned:
    """`tune` an estimator's alpha, and the numbers of any `kernels`, on its cross-validated error.

    `params` is a dict for `set_params`, and `best` is refitted with it on all the rows. Each
    evaluation takes one fit for each fold.

    Args:
        estimator: One of `ltk_jax.estimators`, which gives the starting point and is left as it is.
        X, y, sample_weight, groups: As in its `fit`.
        cv, error: As in `cross_validate`. The error must have a gradient, as the losses do.
        **options: The options of `tune`.

    >>> from sklearn.datasets import load_diabetes
    >>> from ltk_jax.estimators import StructuredSparseRegressor
    >>> X, y = load_diabetes(return_X_y=True)
    >>> tuned = tune_estimator(StructuredSparseRegressor(alpha=1000), X, y, max_evaluations=4)
    >>> tuned.best.alpha < 1000 and bool(tuned.error < tuned.history[0])
    True
    """
    if not is_estimator(estimator):
        raise ValueError(
            f"estimator must be one of ltk_jax.estimators, such as MKLRegressor(), not "
            f"{estimator!r}. For a fit function, use tune."
        )
    job: Any = make_job(estimator, (X, y), {"sample_weight": sample_weight, "groups": groups})
    folds = job.folds(cv)

    def mean_error(params: dict[str, Any]) -> jax.Array:
        others = {name: value for name, value in params.items() if name != "alpha"}
        errors = [
            job.mean_error(scores, held_out, error)
            for given, (_, held_out) in zip(setups, folds, strict=True)
            for scores in job.scores_along(*given, [params["alpha"]], **others)
        ]
        return jnp.mean(jnp.stack(errors))

    with job.precision():
        setups = [job.on_fold(fold) for fold in folds]
        model, (_, training, _, repeats, first) = setups[0]
        if (alpha := estimator._given_alpha()) is None:
            alpha = model._select(training, repeats.holdout, first, first.pose(training))[0]
        tuned = tune(mean_error, {"alpha": alpha, **(first.tunable or {})}, **options)
        params = jax.tree.map(
            lambda leaf: np.array(leaf) if leaf.ndim else float(leaf), tuned.params
        )
        job.estimator.set_params(**params)
        (best,) = job.fits([params["alpha"]])
    return dataclasses.replace(tuned, params=params, best=best)
