"""From the arguments of the sparse fits to the problem that they describe."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ltk_jax._base.arrays import divide
from ltk_jax._base.inputs import Faults, _as_real, as_float, as_shifted, not_finite, screened
from ltk_jax._base.pytrees import pytree, static
from ltk_jax._duality.units import Standard, Units, standard_form
from ltk_jax._sparse.columns import Columns
from ltk_jax._sparse.problem import SparseProblem
from ltk_jax.constraints._base import EMPTY, Constraint, as_constraint, require_cone
from ltk_jax.losses import Loss

_BAD_X = "X contains NaN or infinity. Drop or fill the missing values."


@pytree
class SparseArguments:
    """A call's arguments, with y in standard units. `origin` has been taken from X already."""

    X: jax.Array
    origin: jax.Array
    standard: Standard
    constraint: Constraint
    outputs: tuple[int, ...] = static()

    def centre(self) -> jax.Array | None:
        """What an intercept takes from each column of X: about its mean, and a constant."""
        if not self.standard.risk.fit_intercept:
            return None
        X, weight = lax.stop_gradient((self.X, self.standard.risk.weight))
        # Measured from one of the rows, the mean of equal entries is exact.
        row = X[jnp.argmax(weight[:, 0])]
        return row + divide(weight[:, 0] @ jnp.where(weight > 0, X - row, 0), jnp.sum(weight))

    def problem(self) -> tuple[SparseProblem, Units, Faults, Faults]:
        """Inside `jit`: the problem in standard units, its bad values, and if its set is empty."""
        risk, constraint, d = self.standard.risk, self.constraint, self.X.shape[1]
        X = self.X if (centre := self.centre()) is None else self.X - centre
        columns, unit, sizes = Columns.of(X, risk.weight)
        _, gamma, units, faults = self.standard.with_features(unit)
        squares = lax.stop_gradient(columns.squares(risk.weight))
        problem = SparseProblem(
            columns, squares, risk, gamma, constraint, units.weights, not units.priced
        )
        bad = Faults({_BAD_X: not_finite(sizes) | not_finite(squares)}) | faults
        bad |= constraint._faults(d, self.X.dtype)
        return problem, units, bad, Faults({EMPTY: constraint._is_empty(d, self.X.dtype)})


def sparse_arguments(
    X: Any,
    y: Any,
    gamma: Any,
    constraint: Constraint,
    squared: bool,
    loss: Loss,
    sample_weight: Any,
    fit_intercept: bool,
) -> SparseArguments:
    given = _as_real(X, "X")
    X = as_float(given, "X")
    if X.ndim != 2 or X.size == 0:
        raise ValueError(
            f"X must have shape (m, d) and not be empty, but its shape is {X.shape}. For one "
            "column, pass X[:, None]; for a batch, use jax.vmap."
        )
    (m, d), dtype = X.shape, X.dtype
    standard, outputs = standard_form(
        y, m, dtype, gamma, loss, sample_weight, fit_intercept, priced=not squared
    )
    origin: Any = np.zeros(d, dtype)
    if fit_intercept and given.dtype != dtype:
        X, origin = as_shifted(given, "X", dtype, counted=standard.risk.weight > 0)
    constraint = as_constraint(constraint, dtype)
    constraint._check_size(d)
    if squared:
        require_cone(constraint, d, "squared=True")
    standard = standard._replace(faults=screened(standard.faults))
    return SparseArguments(X, origin, standard, constraint, outputs)
