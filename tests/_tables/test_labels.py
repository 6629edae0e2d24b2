"""The names of columns, classes and tasks."""

import enum

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from reading_helpers import reader

from ltk_jax._tables import targets
from ltk_jax.estimators import MKLRegressor, MultiTaskRegressor, StructuredSparseRegressor

X = np.random.default_rng(0).normal(size=(40, 3))
YEARS, TASK = pd.DataFrame(X, columns=[2019, 2020, 2021]), np.arange(40) % 3


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("names", [[2019, 2020, 2021], [0, 1, 2], [2, 0, 1], ["a", 1, 2.5]])
def test_columns_are_matched_by_names_of_any_type(names):
    model = reader(table := pd.DataFrame(X, columns=names))
    for form in table, table.iloc[:, [2, 0, 1]], table.rename(columns=str).iloc[:, ::-1], X:
        np.testing.assert_array_equal(model._read_X(form).X, X)


def test_other_integer_names_are_refused():
    with pytest.raises(ValueError, match=r"'2022'\], but the fit had \['2019'"):
        reader(YEARS)._read_X(YEARS.rename(columns={2019: 2022}).iloc[:, ::-1])


def test_options_may_name_columns_by_integers():
    model = StructuredSparseRegressor(1.0, groups={"late": [2020, 2021]}, unpenalized=[2019])
    model.fit(YEARS, X[:, 1])
    assert (model.covariate_names_, model.weight_names_) == (["2019"], ["late"])
    model = MKLRegressor(views=[[2021], np.array([2019, 2020])]).fit(YEARS, X[:, 1])
    assert list(model.view_weights_) == ["2021", "2019+2020"]


def test_an_integer_that_may_be_a_name_or_a_position_is_a_position_and_warns():
    table = pd.DataFrame(X, columns=[1, 2, 3])
    with pytest.warns(UserWarning, match="unpenalized lists 1, .* position.*write '1'"):
        assert reader(table, unpenalized=[1])._unpenalised_columns() == {1}
    assert reader(table, unpenalized=["1"])._unpenalised_columns() == {0}
    assert reader(table, unpenalized=[1, 3])._unpenalised_columns() == {0, 2}


@pytest.mark.filterwarnings("error")
def test_tasks_are_matched_by_what_they_mean():
    table = YEARS.copy()
    table[2021] = np.array(["01", "Oslo", "false"])[TASK]
    model = MultiTaskRegressor(1.0, task_column=2021).fit(table, X[:, 0] * TASK)
    for j, label in enumerate([1, " oslo", False]):
        row = table[j : j + 1].copy()
        row[2021] = label
        assert model.predict(row) == pytest.approx(model.predict(table)[j])
    with pytest.raises(ValueError, match="'OSLO' was in the fit"):
        model.adapt(table[1:2].replace("Oslo", "OSLO"), [1.0])


def test_classes_are_matched_by_what_they_mean():
    classes, index = targets.read_classes(["no", "yes ", "yes", " no"])
    assert (classes.tolist(), index.tolist()) == (["no", "yes"], [0, 1, 1, 0])
    assert targets.weight_of_each_class({"Yes": 3}, classes, np.ones(2)).tolist() == [1, 3]
    with pytest.warns(UserWarning, match=r"y holds \['Yes', 'yes'\], which differ only in letter"):
        assert len(targets.read_classes(["Yes", "yes", "no"])[0]) == 3


@pytest.mark.parametrize("y", [list(enum.Enum("Size", "S M L")), pd.cut([1, 5, 9], 3)])
def test_enums_and_bins_are_classes(y):
    classes, index = targets.read_classes(y)
    assert classes[index].tolist() == list(y)


@pytest.mark.parametrize("hold", [pd.Series, pl.Series, pa.array, list, np.ndarray.tolist])
def test_times_are_refused_as_responses_and_weights(hold):
    times = hold(np.array([60, 90], "m8[ms]"))
    with pytest.raises(ValueError, match=r"y holds durations.*total_seconds"):
        targets.read_responses(times)
    with pytest.raises(ValueError, match="sample_weight holds durations"):
        targets.read_sample_weight(times, 2)
