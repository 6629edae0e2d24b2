"""Tables of categories, dates and missing values."""

import numpy as np
import pandas as pd
import polars
import pytest
from sklearn.linear_model import LinearRegression

import ltk_jax as ltk
from ltk_jax.estimators import MKLRegressor, MultiTaskRegressor, StructuredSparseRegressor

rng = np.random.default_rng(0)
DAYS, AREA = rng.integers(700, size=60), rng.uniform(30, 200, 60)
TABLE = pd.DataFrame(
    {
        "area": np.where(np.arange(60) % 10 == 3, np.nan, AREA),
        "town": rng.choice(["lima", "oslo", "pune"], 60),
        "garden": rng.random(60) < 0.5,
        "sold": pd.Timestamp("2020-01-01") + pd.to_timedelta(DAYS, "D"),
    }
)
Y = 2 * TABLE["area"].fillna(TABLE["area"].median()) + 90 * (TABLE["town"] == "oslo") + 0.1 * DAYS


def test_a_linear_model_is_in_the_columns_own_units():
    model = StructuredSparseRegressor().fit(TABLE, Y)
    coef = dict(zip(model.coef_names_, model.coef_, strict=True))
    assert coef["area"] == pytest.approx(2, rel=1e-3)
    assert coef["sold"] * 86400 == pytest.approx(0.1, rel=1e-2)
    assert coef["town=oslo"] - coef["town=lima"] == pytest.approx(90, rel=1e-2)
    assert model.weight_names_ == list(TABLE)
    coded = np.c_[TABLE["area"].fillna(TABLE["area"].median()), TABLE["town"] == "oslo", DAYS]
    shares = (LinearRegression().fit(coded, Y).coef_ * coded.std(axis=0)) ** 2
    np.testing.assert_allclose(
        model.feature_importances_[[0, 1, 3]], shares / shares.sum(), atol=1e-3
    )


@pytest.mark.parametrize("cls", [MKLRegressor, StructuredSparseRegressor, MultiTaskRegressor])
def test_every_way_of_holding_a_table_gives_one_model(cls, tmp_path):
    model = cls().fit(TABLE, Y)
    expected = model.predict(TABLE)
    assert model.score(TABLE, Y) > 0.99
    assert np.array_equal(model.predict(TABLE[TABLE.columns[::-1]]), expected)
    for table in (
        TABLE.astype({"town": "category", "area": "Float64", "garden": "boolean"}),
        TABLE.astype({"sold": str}),
        TABLE.astype(object).to_numpy().tolist(),
    ):
        np.testing.assert_allclose(cls().fit(table, Y).predict(table), expected, atol=0.01)
    ltk.save(model, tmp_path / "model")
    assert np.array_equal(ltk.load(tmp_path / "model").predict(TABLE), expected)
    with pytest.warns(UserWarning, match="'town' holds categories that the fit did not.*'rome'"):
        by_town = [model.predict(TABLE[:1].assign(town=x))[0] for x in ("lima", "rome", "oslo")]
    assert by_town == sorted(by_town)


def test_polars_is_read_as_pandas_is():
    columns = {name: TABLE[name].to_numpy() for name in TABLE} | {"town": TABLE["town"].tolist()}
    columns["sold"] = columns["sold"].astype("datetime64[ms]")
    table = polars.DataFrame(columns, nan_to_null=True)
    model, expected = MKLRegressor().fit(table, Y), MKLRegressor().fit(TABLE, Y).predict(TABLE)
    np.testing.assert_allclose(model.predict(table[table.columns[::-1]]), expected, atol=0.01)


def test_rows_may_lack_a_whole_view():
    table = TABLE.assign(town=TABLE["town"].where(TABLE["area"].notna()))
    views = {"house": ["area", "town"], "sale": ["sold"], "garden": ["garden"]}
    model = MKLRegressor(views=views).fit(table, Y)
    assert model.score(table, Y) > 0.95
    assert model.view_weights_["garden"] == 0


def test_a_rare_remark_is_read_and_a_name_for_each_row_is_refused():
    x, words = np.linspace(0, 1, 300), [f"see page {i} of the file" for i in range(300)]
    table = pd.DataFrame({"x": x, "remark": pd.Series(words).where(np.arange(300) % 20 == 0)})
    assert StructuredSparseRegressor().fit(table, 3 * x).score(table, 3 * x) > 0.999
    with pytest.raises(ValueError, match="'remark' holds text that differs in nearly every row"):
        StructuredSparseRegressor().fit(table.assign(remark=words), 3 * x)
