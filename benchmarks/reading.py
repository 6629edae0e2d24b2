"""The time to read a table of 20 mixed columns, beside pandas' time to parse it from CSV.

python benchmarks/reading.py [ROWS]
"""

import io
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa

from ltk_jax.estimators import MKLRegressor


def mixed_table(m: int) -> pd.DataFrame:
    """Floats (two with missing values), integers, booleans, categories, dates and timestamps."""
    rng, start = np.random.default_rng(0), np.datetime64("2020-01-01")
    columns = {f"float {j}": rng.normal(size=m).round(4) for j in range(8)}
    for j in range(2):
        columns[f"float {j}"][rng.random(m) < 0.1] = np.nan
    columns |= {f"count {j}": rng.poisson(20, m) for j in range(3)}
    columns["flag"] = rng.random(m) < 0.5
    for j, count in enumerate((2, 3, 5, 8, 12, 30)):
        columns[f"kind {j}"] = np.array([f"kind {i}" for i in range(count)])[
            rng.integers(count, size=m)
        ]
    columns["day"] = start + rng.integers(1500, size=m)
    columns["time"] = start + rng.integers(10**8, size=m).astype("m8[s]")
    return pd.DataFrame(columns)


def seconds(run: Callable[..., Any], *arguments: Any, calls: int = 1) -> float:
    """The processor time of one call, as the least of three tries."""
    times = []
    for _ in range(3):
        start = time.process_time()
        for _ in range(calls):
            run(*arguments)
        times.append((time.process_time() - start) / calls)
    return min(times)


def main(m: int = 1_000_000) -> None:
    text = mixed_table(m).to_csv(index=False).encode()
    table = pd.read_csv(io.BytesIO(text))
    parsing = seconds(lambda: pd.read_csv(io.BytesIO(text)))
    print(f"pd.read_csv of {m:,} rows: {parsing:.2f} s")
    model = MKLRegressor(memory_budget=np.inf)
    y = np.random.default_rng(1).normal(size=m)
    makes = {"pandas": table, "polars": pl.from_pandas(table), "pyarrow": pa.table(table)}
    for make, X in makes.items():
        fit, predict = seconds(model._read_training, X, y, None), seconds(model._read_X, X)
        row = seconds(model._read_X, X[:1], calls=300)
        print(
            f"{make}: {fit:.2f} s in fit ({fit / parsing:.2f} times read_csv), {predict:.2f} s in "
            f"predict ({predict / parsing:.2f} times), {1e6 * row:.0f} µs for one row"
        )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
