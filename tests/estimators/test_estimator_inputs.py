"""Data as people hold it gives the same model as clean arrays, or a message with the cause."""

import numpy as np
import pandas as pd
import pytest

from ltk_jax.constraints import Wedge
from ltk_jax.estimators import (
    ContinuousKernelRegressor,
    MKLClassifier,
    MKLRegressor,
    MultiTaskRegressor,
    StructuredSparseRegressor,
)
from ltk_jax.kernels import GaussianFamily
from ltk_jax.losses import Hinge

pytestmark = pytest.mark.lengthy

rng = np.random.default_rng(1)
X = np.column_stack([rng.integers(-5, 6, (40, 2)), rng.integers(2, size=40)]).astype(float)
IS_POSITIVE, Y = X[:, 0] + X[:, 2] > 0, X[:, 0] - X[:, 1]
TABLE, TASK = pd.DataFrame(X, columns=["age", "dose", "smokes"]), np.arange(40) % 3
CITIES = np.array(["lima", "oslo", "pune"])[TASK]


@pytest.mark.parametrize(
    "table",
    [
        X.tolist(),
        X.astype(np.int8),
        X.astype(np.float32),
        X.astype(object),
        np.asfortranarray(X),
        TABLE,
        TABLE.set_axis(range(100, 20, -2)),
        TABLE.astype({"age": int, "smokes": bool}),
        TABLE.astype({"age": "Int64", "dose": "Float32", "smokes": "boolean"}),
    ],
    ids=range(9),
)
def test_any_table_gives_the_same_model(table):
    expected = MKLRegressor().fit(X, Y).predict(X)
    np.testing.assert_allclose(MKLRegressor().fit(table, Y.tolist()).predict(table), expected)


@pytest.mark.parametrize("pair", [("no", "yes"), (0, 1), (1, 2), (False, True), (-1.0, 1.0)])
@pytest.mark.parametrize(
    "hold",
    [
        list,
        np.array,
        pd.Series,
        pd.array,
        pd.Categorical,
        lambda labels: np.array(labels, dtype=object),
    ],
    ids=["list", "array", "series", "nullable", "categorical", "objects"],
)
def test_any_labels_give_the_same_model(pair, hold):
    labels = [pair[int(positive)] for positive in IS_POSITIVE]
    clean = MKLClassifier().fit(X, IS_POSITIVE * 2 - 1)
    model = MKLClassifier().fit(X, hold(labels))
    assert np.array_equal(model.decision_function(X), clean.decision_function(X))
    assert model.predict(X).tolist() == [pair[int(sign > 0)] for sign in clean.predict(X)]


@pytest.mark.parametrize(
    ("table", "column"),
    [
        (TABLE.assign(city=CITIES), "city"),
        (TABLE.assign(city=pd.Categorical(CITIES)), -1),
        (TABLE.assign(city=pd.array(1000 * TASK + 7)), "city"),
        ([[city, *row] for city, row in zip(CITIES.tolist(), X.tolist(), strict=True)], 0),
    ],
    ids=range(4),
)
def test_any_task_labels_give_the_same_model(table, column):
    clean = np.column_stack([X, TASK])
    expected = MultiTaskRegressor(task_column=3).fit(clean, Y * TASK).predict(clean)
    model = MultiTaskRegressor(task_column=column).fit(table, Y * TASK)
    np.testing.assert_allclose(model.predict(table), expected, atol=1e-9)


def changed(values, value):
    return [value, *list(values)[1:]]


@pytest.mark.parametrize(
    ("model", "table", "y", "message"),
    [
        (MKLRegressor(views=[["age", "wieght"]]), TABLE, Y, "'wieght'.*'age', 'dose', 'smokes'"),
        (MKLRegressor(views=[["age"]]), X, Y, "X has no column names"),
        (MKLRegressor(), TABLE.assign(dose=changed(Y, np.inf)), Y, "'dose' holds infinity"),
        (MKLRegressor(), X, changed(Y, None), "y has 1 missing"),
        (MKLRegressor(), X, np.ma.masked_array(Y, np.arange(40) == 0), "y has 1 missing"),
        (MKLRegressor(), X, CITIES, "y must hold numbers.*use a classifier"),
        (MKLRegressor(), X, Y[1:], "X has 40 rows but y has 39"),
        (MKLClassifier(), X, ["a"] * 40, r"y has 1 class: \['a'\]"),
        (MKLClassifier(), X, changed(CITIES.tolist(), np.nan), "y has 1 missing"),
        (MKLClassifier(), X, pd.array(changed(CITIES, None), "string"), "y has 1 missing"),
        (MKLClassifier(), X, pd.Series(changed(CITIES.tolist(), 1)), "y mixes labels"),
        (MKLClassifier(), X, Y + 0.5, "continuous"),
        (MKLClassifier(class_weight={"Olso": 2}), X, CITIES, "class_weight names 'Olso'"),
        (MKLClassifier(class_weight={0: 0}), X, IS_POSITIVE, "positive weight, has 1 class"),
        (MKLRegressor(loss=Hinge()), X, Y, "MKLRegressor's loss must be"),
        (MKLRegressor(loss="huber"), X, Y, r"Huber\(1.0\)"),
        (MKLRegressor(alpha=[1, 2]), X, Y, "alpha must be one positive"),
        (MKLRegressor(kernels="rbf"), X, Y, "kernels must be"),
        (MKLRegressor(fit_intercept="no"), X, Y, "fit_intercept must be True or False"),
        (MKLRegressor(squared=False, p=2), X, Y, "leave p at 1"),
        (MKLRegressor(kernels="precomputed"), np.ones((2, 40, 40)), Y, "np.moveaxis"),
        (
            MKLRegressor(kernels="precomputed", views=[0]),
            np.ones((40, 40, 1)),
            Y,
            "a list of 1 dif",
        ),
        (ContinuousKernelRegressor(family="rbf"), X, Y, "family must be"),
        (ContinuousKernelRegressor(family=GaussianFamily(1, 2), blocks=[0]), X, Y, "drop blocks"),
        (StructuredSparseRegressor(constraint=Wedge), X, Y, "Wedge"),
        (MultiTaskRegressor(task_column="town"), TABLE, Y, "'town'.*'age', 'dose'"),
        (MultiTaskRegressor(task_column=3), X, Y, "a position below 3"),
        (
            MultiTaskRegressor(task_column="city"),
            TABLE.assign(city=changed(CITIES, None)),
            Y,
            "task column has 1 missing",
        ),
        (MultiTaskRegressor(structure="trace"), X, Y, "structure must be"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_fit_names_its_cause(model, table, y, message):
    with pytest.raises(ValueError, match=message):
        model.fit(table, y)


def test_a_bad_prediction_names_its_cause():
    table = TABLE.assign(city=CITIES)
    model, tasks = (
        MKLRegressor().fit(TABLE, Y),
        MultiTaskRegressor(task_column="city").fit(table, Y),
    )
    for fitted, rows, message in [
        (model, TABLE.rename(columns={"dose": "mg"}), "unseen at fit time:\n- mg"),
        (model, table, "unseen at fit time:\n- city"),
        (tasks, TABLE, "yet now missing:\n- city"),
    ]:
        with pytest.raises(ValueError, match=message):
            fitted.predict(rows)


def test_a_test_by_test_stack_is_refused():
    stack = np.stack([np.outer(column, column) for column in X.T], axis=-1)
    model = MKLRegressor(kernels="precomputed").fit(stack, Y)
    with pytest.raises(ValueError, match=r"shape \(m_test, 40, 3\), not \(5, 5, 3\)"):
        model.predict(stack[:5, :5])


def test_views_of_one_name_stay_apart():
    model = MKLRegressor(views="all+columns").fit(TABLE.rename(columns={"age": "all"}), Y)
    assert list(model.view_weights_) == ["all", "all (2)", "dose", "smokes"]
