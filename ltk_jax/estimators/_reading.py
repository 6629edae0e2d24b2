"""How every estimator reads its table: in a fit, and again in the same way for new rows."""

import abc
from collections import Counter
from typing import Any, ClassVar

import numpy as np
import scipy.sparse
from sklearn.base import BaseEstimator
from sklearn.utils import _safe_indexing
from sklearn.utils.validation import validate_data

from ltk_jax._base.columns import flatten_constant_columns
from ltk_jax.estimators import _coding, _memory
from ltk_jax.estimators._covariates import CovariateColumns
from ltk_jax.estimators._training import Rows, Training
from ltk_jax.kernels._rows import resolve_columns


class TableReader(BaseEstimator, abc.ABC):
    """From X, y and weights as people hold them to a `Training`, within the memory budget."""

    memory_budget: Any
    fit_intercept: bool
    n_features_in_: int
    _covariates_ = CovariateColumns()
    # Whether a sparse matrix stays sparse.
    _keeps_sparse: ClassVar[bool] = False
    # Whether a column with gaps gets a second coded column that says where they are.
    _marks_gaps: ClassVar[bool] = False

    @abc.abstractmethod
    def _read_y(self, y: Any, sample_weight: Any) -> tuple[np.ndarray, np.ndarray]:
        """The `y` and `weight` of a `Training`."""

    @abc.abstractmethod
    def _read_more_y(self, y: Any, sample_weight: Any) -> tuple[np.ndarray, np.ndarray]:
        """The same for further rows of a fitted model."""

    def _task_position(self) -> int | None:
        """The column of X that holds each row's task, and is no feature."""
        return None

    def _read_tasks(self, column: Any, reset: bool) -> np.ndarray:
        raise NotImplementedError

    def _checked_table(self, X: Any, reset: bool) -> Any:
        """X with its columns checked, and in the order of the fit."""
        table, names = _coding.as_table(X, self), list(getattr(self, "feature_names_in_", ()))
        given = list(getattr(table, "columns", ()))
        if not reset and given != names and Counter(given) == Counter(set(names)):
            table = table[names]
        validate_data(self, table, reset=reset, skip_check_array=True)
        if scipy.sparse.issparse(table):
            coding = None if reset else self._table_coding
            if not self._keeps_sparse or (coding and (coding.encoders or coding.times)):
                m, d = table.shape
                cure = "This estimator makes them dense, and the structured sparse ones do not. "
                self._require(4 * 8 * m * d, f"{m:,} rows and {d:,} sparse columns", cure)
                return table.toarray()
        return table

    def _read_table(self, X: Any, reset: bool) -> tuple[Any, np.ndarray | None]:
        """That table, and each row's task."""
        table, position = self._checked_table(X, reset), self._task_position()
        if position is None:
            return table, None
        return table, self._read_tasks(_safe_indexing(table, position, axis=1), reset)

    def _feature_positions(self) -> list[int]:
        task = self._task_position()
        return [j for j in range(self.n_features_in_) if j != task]

    @property
    def _table_coding(self) -> _coding.Coding:
        """Files of the first release hold none, since it took only numbers."""
        if hasattr(self, "_coding_"):
            return self._coding_
        return _coding.Coding.of_numbers(self._column_names(), self._feature_positions())

    def _read_X(self, X: Any) -> Rows:
        table, task = self._read_table(X, reset=False)
        coded, filled = self._table_coding(table, self._column_names())
        return Rows(coded, task, filled)

    def _read_training_X(self, X: Any, weight: np.ndarray) -> Rows:
        table, task = self._read_table(X, reset=True)
        self._check_rows(table.shape[0], len(weight))
        names, positions = self._column_names(), self._feature_positions()
        if not positions:
            raise ValueError("X must hold at least one feature besides the task column.")
        self._coding_ = _coding.Coding.learn(table, names, positions, weight, self._marks_gaps)
        m, width = len(weight), len(self._coding_.source)
        entries = table.nnz if scipy.sparse.issparse(table) else m * width
        self._require(4 * 8 * entries, f"{m:,} rows and {width:,} coded columns")
        coded, filled = self._coding_(table, names)
        flatten_constant_columns(coded, weight > 0)
        if apart := self._unpenalised_columns():
            if len(apart) == len(positions):
                raise ValueError("unpenalized lists every column, which leaves nothing to learn.")
            chosen = np.flatnonzero(np.isin(self._coding_.source, list(apart)))
            self._covariates_ = CovariateColumns.of(chosen, coded, weight, self.fit_intercept)
        return Rows(coded, task, filled)

    def _given_names(self) -> tuple[str, ...] | None:
        return tuple(self.feature_names_in_) if hasattr(self, "feature_names_in_") else None

    def _unpenalised_columns(self) -> set[int]:
        listed = getattr(self, "unpenalized", None)
        if listed is None or (hasattr(listed, "__len__") and not len(listed)):
            return set()
        return set(resolve_columns(listed, self.n_features_in_, self._given_names(), "unpenalized"))

    def _check_rows(self, of_X: int, of_y: int) -> None:
        if of_X != of_y:
            raise ValueError(f"X has {of_X} rows but y has {of_y}: they must match.")

    def _read_training(self, X: Any, y: Any, sample_weight: Any, scored: Any = False) -> Training:
        """Rows of no weight become copies of one that counts, unless they are to be `scored`."""
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        targets, weight = self._read_y(y, sample_weight)
        rows, task, filled = self._read_training_X(X, weight)
        training = Training(rows, targets, weight, task, filled)
        if (absent := (weight == 0) & ~np.asarray(scored)).any():
            stand_in = np.where(absent, weight.argmax(), np.arange(len(weight)))
            training = training.take(stand_in)._replace(weight=weight, task=task)
        return training

    def _require(self, needed: float, what: str, cure: str = "") -> None:
        """Refuse a fit on `what` that needs more bytes than `memory_budget`."""
        _memory.require(needed, self.memory_budget, what, cure)

    def _column_names(self) -> list[str]:
        default = (f"x{j}" for j in range(self.n_features_in_))
        return list(getattr(self, "feature_names_in_", default))
