"""A table of any make, and its columns."""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Self

import narwhals.stable.v2 as nw
import numpy as np
import scipy.sparse
from narwhals.stable.v2.dependencies import is_pandas_dataframe, is_pandas_series
from sklearn.utils import check_array

from ltk_jax._tables.values import DATE, DURATION, NUMBER, ZONED_DATE

_TEXT = (nw.String, nw.Categorical, nw.Enum)


@functools.cache
def _arrow() -> Any:
    """pyarrow if it is installed, which reads text many times faster than Python."""
    with contextlib.suppress(ImportError):
        import pyarrow

        return pyarrow


def _is_number(dtype: Any) -> bool:
    return dtype.is_float() or dtype.is_integer()


def _seconds(dates: np.ndarray) -> np.ndarray:
    return (dates - np.datetime64(0, "s")) / np.timedelta64(1, "s")


def _iso_dates(text: nw.Series[Any]) -> tuple[str, np.ndarray] | None:
    array = text.cast(nw.String).to_arrow()
    for unit, zone in (DATE, None), (ZONED_DATE, "UTC"):
        with contextlib.suppress(ValueError):
            dtype = _arrow().timestamp("us", zone)
            array.drop_null()[:1].cast(dtype)  # Other text fails here, and at once.
            return unit, _seconds(np.asarray(array.cast(dtype)))
    return None


class Column:
    """A flat array, or a series of any make."""

    def __init__(self, data: Any) -> None:
        self.data = data
        # Its numbers, by the way in which they were read.
        self.numbers: dict[Any, np.ndarray] = {}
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
        if self.series.implementation.is_pyarrow():  # narwhals cannot list bins there.
            return self.series.to_arrow().dictionary.to_pylist()
        return self.series.cat.get_categories().to_list()

    @functools.cached_property
    def measured(self) -> tuple[str, np.ndarray] | None:
        """The unit and the floats, with NaN for what is missing, if the library can tell them."""
        series, is_zoned = self.series, False
        if series is None:
            array = np.asarray(self.data)
        elif series.dtype == nw.Boolean:
            array = series.cast(nw.Float64).to_numpy()
        elif _is_number(series.dtype) or series.dtype in (nw.Datetime, nw.Duration):
            array, is_zoned = series.to_numpy(), bool(getattr(series.dtype, "time_zone", None))
        else:
            return _iso_dates(series) if series.dtype == nw.String and _arrow() else None
        if array.dtype.kind == "M":
            return ZONED_DATE if is_zoned else DATE, _seconds(array)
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
        elif series is not None and series.dtype in _TEXT and _arrow():
            series = series if self.is_categorical else series.cast(nw.String)
            found = series.to_arrow().dictionary_encode()
            used = found.indices.cast("int64").dictionary_encode()
            values = found.dictionary.take(used.dictionary).to_pylist()
            index = np.asarray(used.indices.fill_null(-1))
        else:
            items = list(self.data) if series is None else series.to_list()
            known: dict[Any, int] = {None: -1}
            index = np.array([known.setdefault(x, len(known) - 1) for x in items])
            values = list(known)[1:]
        return [*values, None], np.where(index < 0, len(values), index).astype(int, copy=False)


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
            is_plain = all(map(_is_number, self.data.schema.dtypes()))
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
