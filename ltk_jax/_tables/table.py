"""A table of any make, and its columns."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Self

import narwhals as nw
import numpy as np
import scipy.sparse
from narwhals.dependencies import is_pandas_dataframe, is_pandas_series
from sklearn.utils import check_array

from ltk_jax._tables.values import DATE, DURATION, NUMBER, ZONED_DATE


class Column:
    """A flat array, or a series of any make."""

    def __init__(self, data: Any) -> None:
        self.data = data
        is_array = isinstance(data.dtype, np.dtype)  # as are pandas' plain columns
        self.series = None if is_array else nw.from_native(data, series_only=True)

    @property
    def is_categorical(self) -> bool:
        return self.series is not None and self.series.dtype in (nw.Categorical, nw.Enum)

    @property
    def order(self) -> list[Any] | None:
        """The categories of an ordered categorical, whether they occur or not."""
        if self.series is None or not (
            self.is_categorical and nw.is_ordered_categorical(self.series)
        ):
            return None
        return self.series.cat.get_categories().to_list()

    @functools.cached_property
    def measured(self) -> tuple[str, np.ndarray] | None:
        """The unit and the floats, with NaN for what is missing, if the dtype tells them."""
        series, is_zoned = self.series, False
        if series is None:
            array = np.asarray(self.data)
        elif series.dtype.is_numeric() or series.dtype == nw.Boolean:
            array = (series if series.dtype == nw.Float32 else series.cast(nw.Float64)).to_numpy()
        elif series.dtype in (nw.Datetime, nw.Duration):
            array, is_zoned = series.to_numpy(), bool(getattr(series.dtype, "time_zone", None))
        else:
            return None
        if array.dtype.kind == "M":
            seconds = (array - np.datetime64(0, "s")) / np.timedelta64(1, "s")
            return ZONED_DATE if is_zoned else DATE, seconds
        if array.dtype.kind == "m":
            return DURATION, array / np.timedelta64(1, "s")
        return (NUMBER, array.astype(float, copy=False)) if array.dtype.kind in "biuf" else None

    @functools.cached_property
    def distinct(self) -> tuple[list[Any], np.ndarray]:
        """The values that occur and then None, and each row's position among them."""
        series = self.series
        if is_pandas_series(nw.to_native(self.data, pass_through=True)):
            index, found = self.data.factorize()
            values = found.tolist()
        elif series is not None and series.dtype in (nw.String, nw.Categorical, nw.Enum):
            series = series.cast(nw.String)
            values = series.drop_nulls().unique().to_list()
            places = series.fill_null("").replace_strict(
                values or [""], range(len(values) or 1), default=-1, return_dtype=nw.Int64
            )
            index = np.where(series.is_null().to_numpy(), -1, places.to_numpy())
        else:
            items = list(self.data) if series is None else series.to_list()
            known: dict[Any, int] = {None: -1}
            index = np.array([known.setdefault(x, len(known) - 1) for x in items])
            values = list(known)[1:]
        return [*values, None], np.where(index < 0, len(values), index)


@dataclasses.dataclass
class Table:
    """`data` is an array (m, d), a sparse matrix or a dataframe; `labels` name its columns."""

    data: Any
    labels: tuple[Any, ...] | None = None
    _columns: dict[int, Column] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, X: Any, owner: Any) -> Self:
        """Entries keep their types. A sparse matrix is copied, and a lazy table is computed."""
        options = {"ensure_all_finite": False, "input_name": "X", "estimator": owner}
        if type(X) is np.ndarray and X.ndim == 2 and X.size and X.dtype.kind != "c":
            return cls(X)
        if scipy.sparse.issparse(X):
            X = scipy.sparse.csc_array(X) if X.ndim == 2 else X
            X = check_array(X, "csc", dtype=float, copy=True, **options)
            X.sum_duplicates()
            return cls(X)
        # narwhals takes neither repeated names nor a short time over pandas' rows.
        frame = X if is_pandas_dataframe(X) else nw.from_native(X, pass_through=True)
        frame = frame.collect() if isinstance(frame, nw.LazyFrame) else frame
        if isinstance(frame, nw.DataFrame) or is_pandas_dataframe(frame):
            if 0 not in frame.shape:
                names: Any = frame.columns
                return cls(frame, tuple(names if isinstance(names, list) else names.tolist()))
            X = np.empty(frame.shape)
        elif np.ma.is_masked(X):
            X = X.astype(float if X.dtype.kind in "biuf" else object).filled(np.nan)
        elif isinstance(X, list | tuple) and np.asarray(X).dtype.kind in "SUmM":
            X = np.asarray(X, dtype=object)
        return cls(check_array(X, dtype=None, **options))

    def __len__(self) -> int:
        return self.data.shape[0]

    @property
    def is_sparse(self) -> bool:
        return scipy.sparse.issparse(self.data)

    @property
    def native(self) -> Any:
        return nw.to_native(self.data, pass_through=True)

    def take(self, positions: Sequence[int]) -> Self:
        """Those columns of a dataframe."""
        data = getattr(self.data, "iloc", self.data)[:, list(positions)]
        return type(self)(data, self.labels and tuple(self.labels[j] for j in positions))

    def column(self, position: int) -> Column:
        if position not in self._columns:
            data = getattr(self.data, "iloc", self.data)[:, position]
            self._columns[position] = Column(data.toarray().ravel() if self.is_sparse else data)
        return self._columns[position]

    def numbers(self) -> Any:
        """The whole table as a matrix, if its dtypes are all plain numbers. It may be no copy."""
        if isinstance(self.data, nw.DataFrame):
            is_plain = all(x.is_float() or x.is_integer() for x in self.data.schema.dtypes())
            return self.data.to_numpy() if is_plain else None
        dtypes = [self.data.dtype] if self.labels is None else set(self.data.dtypes)
        if not all(isinstance(x, np.dtype) and x.kind in "biuf" for x in dtypes):
            return None
        return self.data if self.labels is None else self.data.to_numpy(float)

    def rows(self) -> Sequence[Sequence[Any]]:
        """As Python objects, which is the quickest way to read a few."""
        if isinstance(self.data, nw.DataFrame):
            return self.data.rows()
        return self.data if self.labels is None else self.data.to_numpy(object)
