"""The tables and columns of pandas and polars as plain data. Neither is imported until met."""

import io
from typing import Any

import numpy as np


def pandas_as_data(value: Any) -> list[Any]:
    """[kind, parts...], which may hold further pandas objects. `TypeError` if it would lose any."""
    import pandas as pd

    if value is pd.NA or value is pd.NaT:
        return ["NA" if value is pd.NA else "NaT"]
    if type(value) in (pd.Timestamp, pd.Timedelta, pd.Period):
        return ["scalar", pd.Index([value])]
    if type(value) is pd.Interval:
        return ["Interval", value.left, value.right, value.closed]
    if isinstance(value, pd.api.extensions.ExtensionArray):
        return ["array", pd.Series(value)]
    if type(value) is pd.DataFrame:
        columns = [_column_as_data(column) for _, column in value.items()]
        return ["DataFrame", columns, value.columns, value.index, value.attrs]
    if type(value) is pd.Series:
        return ["Series", _column_as_data(value), value.name, value.index, value.attrs]
    if type(value) is pd.MultiIndex:
        return ["MultiIndex", list(value.levels), list(map(np.array, value.codes)), [*value.names]]
    if type(value) is pd.RangeIndex:
        return ["RangeIndex", range(value.start, value.stop, value.step), value.name]
    if isinstance(value, pd.Index):
        return ["Index", _column_as_data(value), value.name, getattr(value, "freqstr", None)]
    raise TypeError("only tables, columns and their entries can be")


def _column_as_data(column: Any) -> list[Any]:
    import pandas as pd

    dtype, values = column.dtype, column.array
    if isinstance(dtype, np.dtype):
        return ["numpy", np.asarray(column)]
    if isinstance(dtype, pd.CategoricalDtype):
        return ["categorical", values.codes, dtype.categories, dtype.ordered]
    if pd.api.types.pandas_dtype(str(dtype)) != dtype:
        raise TypeError(f"the name {dtype} does not give its dtype back")
    if isinstance(dtype, pd.DatetimeTZDtype):
        return ["zoned", np.asarray(values.tz_convert(None)), str(dtype)]
    if isinstance(dtype, pd.PeriodDtype):
        return ["period", values.asi8, str(dtype)]
    return ["extension", values.to_numpy(object, na_value=None), str(dtype)]


def _column_from_data(kind: str, values: np.ndarray, *details: Any) -> Any:
    import pandas as pd

    if kind == "categorical":
        return pd.Categorical.from_codes(values, *details)
    if details and isinstance(pd.api.types.pandas_dtype(*details), np.dtype):
        raise TypeError(f"{details[0]} is not a dtype of pandas")  # NumPy's can be of any size.
    if kind == "zoned":
        return pd.array(values).tz_localize("UTC").astype(*details)
    if kind == "period":
        return pd.arrays.PeriodArray(values, *details)
    return values if kind == "numpy" else pd.array(values, *details)


def pandas_from_data(kind: str, *parts: Any) -> Any:
    import pandas as pd

    def series(column: Any) -> Any:
        values = _column_from_data(*column)
        return pd.Series(values, dtype=values.dtype)

    match kind, *parts:
        case ["NA" | "NaT"]:
            return getattr(pd, kind)
        case "scalar", index:
            return index[0]
        case "Interval", left, right, closed:
            return pd.Interval(left, right, closed)
        case "array", column:
            return pd.Series(column).array
        case "DataFrame", columns, names, index, attrs:
            table = pd.DataFrame(dict(enumerate(map(series, columns))), pd.RangeIndex(len(index)))
            table.columns, table.index, table.attrs = names, index, attrs
            return table
        case "Series", column, name, index, attrs:
            found = series(column)
            found.name, found.index, found.attrs = name, index, attrs
            return found
        case "MultiIndex", levels, codes, names:
            return pd.MultiIndex(levels, codes, names=names)
        case "RangeIndex", steps, name:
            return pd.RangeIndex.from_range(steps, name)
        case "Index", column, name, frequency:
            values = series(column)
            index = pd.Index(values, values.dtype, name=name)
            return index if frequency is None else type(index)(index, freq=frequency)
    raise KeyError(kind)


def polars_as_data(value: Any) -> list[Any]:
    """[kind, its bytes in Arrow's IPC format]."""
    import polars as pl

    if type(value) not in (pl.DataFrame, pl.Series):
        raise TypeError("only a DataFrame or a Series can be")
    table = value.to_frame() if type(value) is pl.Series else value
    if pl.Object in table.dtypes:
        raise TypeError("it has a column of Python objects")
    return [type(value).__name__, table.write_ipc(None).getvalue()]


def polars_from_data(kind: str, content: bytes) -> Any:
    import polars as pl

    table = pl.read_ipc(io.BytesIO(content))
    return table.to_series() if kind == "Series" else table
