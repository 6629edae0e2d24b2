"""Reading as an estimator does, with no fit to compile."""

import numpy as np
import pandas as pd

from ltk_jax.estimators import MKLRegressor


def reader(X, weight=None, **options):
    model = MKLRegressor(**options)
    weight = np.ones(len(X)) if weight is None else np.asarray(weight, float)
    model._read_training_X(X, weight, np.zeros(len(X)))
    return model


def frame(values):
    return pd.DataFrame({"x": values})


def coded(fitted, asked=None):
    """The column `asked`, as it is coded after a fit on `fitted`: alone or together, the same."""
    model, table = reader(frame(fitted)), frame(fitted if asked is None else asked)
    together = model._read_X(pd.concat([table] * 9)).X[: len(table)]
    for j in range(min(len(table), 4)):
        np.testing.assert_array_equal(model._read_X(table[j : j + 1]).X[0], together[j])
    return together
