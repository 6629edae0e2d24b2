"""How every estimator reads its table: in a fit, and again in the same way for new rows."""

import abc
from typing import Any, ClassVar

import numpy as np
from sklearn.base import BaseEstimator

from ltk_jax._selection.training import Rows, Training
from ltk_jax._tables.coding import Coding
from ltk_jax._tables.covariates import CovariateColumns
from ltk_jax._tables.names import by_name, in_order, own_names
from ltk_jax._tables.table import Table
from ltk_jax.estimators import _memory
from ltk_jax.kernels._views import resolve_columns


class TableReader(BaseEstimator, abc.ABC):
    """From X, y and weights as people hold them to a `Training`, within the memory budget."""

    memory_budget: Any
    fit_intercept: bool
    n_features_in_: int
    _covariates_: CovariateColumns
    # Whether a sparse matrix stays sparse.
    _keeps_sparse: ClassVar[bool] = False
    # Whether a column with missing numbers gets a second coded column that says where they are.
    _marks_missing: ClassVar[bool] = False

    @abc.abstractmethod
    def _read_y(self, y: Any, sample_weight: Any) -> tuple[np.ndarray, np.ndarray]:
        """The `y` and `weight` of a `Training`."""

    def _read_more_y(self, y: Any, sample_weight: Any) -> tuple[np.ndarray, np.ndarray]:
        """The same for further rows of a fitted model."""
        return self._read_y(y, sample_weight)

    def _task_position(self) -> int | None:
        """The column of X that holds each row's task, and is no feature."""
        return None

    def _category_effects(self, weight: np.ndarray) -> int:
        """How many means of y the model learns for each of very many categories."""
        return 0

    def _read_tasks(self, column: Any, reset: bool) -> np.ndarray:
        raise NotImplementedError

    def _checked_table(self, X: Any, reset: bool) -> Table:
        """X with its columns checked, and in the order of the fit."""
        table = Table.of(X, self)
        if reset:
            self.n_features_in_, self._own_names_ = table.data.shape[1], own_names(table)
            if self._own_names_ and self._own_names_ == table.labels:
                self.feature_names_in_ = np.array(table.labels, object)
        table = in_order(table, self._own_names_, self)
        if table.is_sparse and not (self._keeps_sparse and (reset or self._coding_.takes_sparse)):
            m, d = table.data.shape
            cure = "This estimator makes them dense, and the structured sparse ones do not. "
            self._require(4 * 8 * m * d, f"{m:,} rows and {d:,} sparse columns", cure)
            return Table(table.data.toarray())
        return table

    def _read_table(self, X: Any, reset: bool) -> tuple[Table, np.ndarray | None]:
        """That table, and each row's task."""
        table, position = self._checked_table(X, reset), self._task_position()
        if position is None:
            return table, None
        return table, self._read_tasks(table.column(position).data, reset)

    def _feature_positions(self) -> list[int]:
        task = self._task_position()
        return [j for j in range(self.n_features_in_) if j != task]

    def _read_X(self, X: Any) -> Rows:
        table, task = self._read_table(X, reset=False)
        coded, filled = self._coding_(table, self._column_names())
        return Rows(coded, task, filled)

    def _read_training_X(self, X: Any, weight: np.ndarray, y: np.ndarray) -> Rows:
        table, task = self._read_table(X, reset=True)
        self._check_rows(len(table), len(weight))
        names, positions = self._column_names(), self._feature_positions()
        if not positions:
            raise ValueError("X must hold at least one feature besides the task column.")
        options = self._marks_missing, self._category_effects(weight), y
        self._coding_ = Coding.learn(table, names, positions, weight, *options)
        m, width = len(weight), len(self._coding_.source)
        entries = table.data.nnz if table.is_sparse else m * width
        self._require(4 * 8 * entries, f"{m:,} rows and {width:,} coded columns")
        coded, filled = self._coding_(table, names, weight > 0)
        if len(apart := self._unpenalised_columns()) == len(positions):
            raise ValueError("unpenalized lists every column, which leaves nothing to learn.")
        chosen = np.flatnonzero(np.isin(self._coding_.source, list(apart)))
        columns = CovariateColumns(chosen, has_intercept=self._flag("fit_intercept"))
        self._covariates_ = columns.standardised(coded, weight)
        return Rows(coded, task, filled)

    def _flag(self, name: str) -> bool:
        if not isinstance(value := getattr(self, name), bool | np.bool_):
            raise ValueError(f"{name} must be True or False, not {value!r}.")
        return bool(value)

    def _by_name(self, option: str) -> Any:
        """An option that lists columns, in which integers that name columns have become text."""
        return by_name(getattr(self, option, None), self._own_names_, option)

    def _unpenalised_columns(self) -> set[int]:
        listed = self._by_name("unpenalized")
        if listed is None or (hasattr(listed, "__len__") and not len(listed)):
            return set()
        return set(resolve_columns(listed, self.n_features_in_, self._own_names_, "unpenalized"))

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
        rows, task, filled = self._read_training_X(X, weight, targets)
        training = Training(rows, targets, weight, task, filled)
        if (absent := (weight == 0) & ~np.asarray(scored)).any():
            stand_in = np.where(absent, weight.argmax(), np.arange(len(weight)))
            training = training.take(stand_in)._replace(weight=weight, task=task)
        return training

    def _require(self, needed: float, what: str, cure: str = "") -> None:
        """Refuse a fit on `what` that needs more bytes than `memory_budget`."""
        _memory.require(needed, self.memory_budget, what, cure)

    def _column_names(self) -> list[str]:
        return list(self._own_names_ or (f"x{j}" for j in range(self.n_features_in_)))
