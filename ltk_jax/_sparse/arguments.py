"""From the arguments of the sparse fits to the problem that they describe."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from ltk_jax._base.compiling import compiled
from ltk_jax._base.inputs import (
    Faults,
    _as_real,
    as_float,
    as_shifted,
    cast_scalar,
    is_traced,
    not_finite,
    screened,
)
from ltk_jax._base.pytrees import pytree, static
from ltk_jax._duality.units import Standard, Units, standard_form
from ltk_jax._sparse.columns import Columns
from ltk_jax._sparse.matrices import DenseMatrix, Matrix, SparseMatrix, as_sparse, is_sparse
from ltk_jax._sparse.parts import Parts, as_parts
from ltk_jax._sparse.problem import SparseProblem, block_size, can_be_dense
from ltk_jax.constraints._base import EMPTY, Constraint, as_constraint, require_cone
from ltk_jax.losses import Loss

_BAD_X = "X contains NaN or infinity. Drop or fill the missing values."
_BAD_RIDGE = "ridge must be finite, and zero or more."


class Statistics(NamedTuple):
    """What takes a pass over X.

    Attributes:
        centre: What an intercept takes from each column, which is about its mean.
        sizes, squares: Each row's largest entry, and each standard column's squared norm.
        centred: A dense X less its centre, which is a copy, and a constant to JAX.
    """

    centre: jax.Array | None
    sizes: jax.Array
    squares: jax.Array
    centred: DenseMatrix | None


@compiled("centres")
def _statistics(X: Matrix, weight: jax.Array, parts: Parts | None, centres: bool) -> Statistics:
    X, weight, parts = lax.stop_gradient((X, weight, parts))
    centre = X.mean(weight) if centres else None
    X = X if centre is None else X.less(centre)
    sizes, centred = X.row_sizes(), X if centres and isinstance(X, DenseMatrix) else None
    return Statistics(
        centre, sizes, Columns.of(X, sizes, weight, parts)[0].squares(weight), centred
    )


@pytree
class SparseArguments:
    """A call's arguments, with y in standard units. `origin` has been taken from X already.

    `constraint` is over the `parts`, if there are any.
    """

    X: Matrix
    origin: jax.Array
    standard: Standard
    constraint: Constraint
    parts: Parts | None
    ridge: jax.Array | None
    outputs: tuple[int, ...] = static()
    positive: bool = static()
    known: Statistics | None = None

    @property
    def dtype(self) -> Any:
        return self.X.values.dtype

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of rows, and of the coordinates that the set applies to."""
        return self.X.shape[0], self.X.shape[1] if self.parts is None else len(self.parts.factors)

    @property
    def can_be_dense(self) -> bool:
        return can_be_dense(self.X, self.shape)

    @property
    def is_one_block(self) -> bool:
        """Whether a method that needs dense columns would hold all of them at once."""
        return block_size(self.X, self.shape, self.constraint) == self.shape[1]

    def statistics(self) -> Statistics:
        risk = self.standard.risk
        return self.known or _statistics(self.X, risk.weight, self.parts, risk.ignores_origins)

    def measured(self, keeps_copy: bool) -> "SparseArguments":
        """For eager fits: with its statistics, which do not depend on gamma."""
        known = self.statistics()
        return dataclasses.replace(
            self, known=known if keeps_copy else known._replace(centred=None)
        )

    def with_gamma_times(self, factor: Any) -> "SparseArguments":
        standard = self.standard._replace(gamma=self.standard.gamma * factor)
        return dataclasses.replace(self, standard=standard)

    def problem(self) -> tuple[SparseProblem, Units, Faults, Faults]:
        """Inside `jit`: the problem in standard units, its bad values, and if its set is empty."""
        risk, constraint, d = self.standard.risk, self.constraint, self.shape[1]
        centre, sizes, squares, centred = self.statistics()
        X = (self.known and centred) or (self.X if centre is None else self.X.less(centre))
        columns, unit = Columns.of(X, sizes, risk.weight, self.parts)
        _, gamma, units, faults = self.standard.with_features(unit)
        ridge = None if self.ridge is None else self.ridge * (units.norm / units.slope) / unit
        flags = not units.priced, self.positive
        problem = SparseProblem(
            columns, squares, risk, gamma, ridge, constraint, units.weights, *flags
        )
        bad = faults | {_BAD_X: not_finite(sizes) | not_finite(squares)}
        bad |= constraint._faults(d, self.dtype)
        return problem, units, bad, Faults({EMPTY: constraint._is_empty(d, self.dtype)})


def sparse_arguments(
    X: Any,
    y: Any,
    gamma: Any,
    constraint: Constraint,
    squared: bool,
    loss: Loss,
    sample_weight: Any,
    fit_intercept: bool,
    covariates: Any = None,
    penalty_factors: Any = None,
    ridge: Any = 0.0,
    positive: bool = False,
) -> SparseArguments:
    if not isinstance(positive, bool | np.bool_):
        raise ValueError(f"positive must be True or False, not {positive!r}.")
    given = None if is_sparse(X) else _as_real(X, "X")
    matrix: Matrix = as_sparse(X) if given is None else DenseMatrix(as_float(given, "X"))
    if len(matrix.shape) != 2 or 0 in matrix.shape:
        raise ValueError(
            f"X must have shape (m, d) and not be empty, but its shape is {matrix.shape}. For one "
            "column, pass X[:, None]; for a batch, use jax.vmap."
        )
    (m, d), dtype = matrix.shape, matrix.values.dtype
    standard, outputs = standard_form(
        y, m, dtype, gamma, loss, sample_weight, fit_intercept, not squared, covariates
    )
    origin: Any = np.zeros(d, dtype)
    if standard.risk.ignores_origins and isinstance(matrix, SparseMatrix):
        matrix, origin = dataclasses.replace(matrix, origin=origin), matrix.origin
    elif standard.risk.ignores_origins and given is not None and given.dtype != dtype:
        shifted, origin = as_shifted(given, "X", dtype, counted=standard.risk.weight > 0)
        matrix = DenseMatrix(shifted)
    constraint = as_constraint(constraint, dtype)
    constraint._check_size(d)
    if squared:
        require_cone(constraint, d, "squared=True")
    parts, constraint = as_parts(constraint, penalty_factors, d, dtype)
    ridge = cast_scalar(ridge, "ridge", dtype)
    faults = standard.faults | ({} if parts is None else parts.faults())
    if is_traced(ridge) or np.asarray(ridge) != 0:
        faults[_BAD_RIDGE] = ~((ridge >= 0) & (ridge < np.inf))
    else:
        ridge = None
    standard = standard._replace(faults=screened(faults))
    return SparseArguments(
        matrix, origin, standard, constraint, parts, ridge, outputs, bool(positive)
    )
