"""A value comes back whole, or `save` refuses it."""

import collections
import dataclasses
import datetime
import decimal
import enum
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import sklearn
from sklearn import calibration, compose, decomposition, feature_selection, impute, preprocessing
from sklearn.exceptions import InconsistentVersionWarning
from sklearn.isotonic import IsotonicRegression
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline, make_union
from sklearn.tree import DecisionTreeRegressor

import ltk_jax as ltk
from ltk_jax.estimators import MKLRegressor

rng = np.random.default_rng(0)
X = rng.normal(size=(30, 3))
Y = X[:, 0] + X[:, 1] ** 2
DAYS = pd.date_range("2024-03-30", periods=3, name="day")
MIXED = pd.DataFrame(
    {
        "small": np.array([1, 2, 3], np.int8),
        "count": pd.array([2**60 + 1, None, 3], "Int64"),
        "flag": pd.array([True, None, False], "boolean"),
        "word": ["a", None, "é"],
        "text": pd.array(["a", None, "c"], "string"),
        "anything": np.array(["a", "b", "c"], object),
        "size": pd.Categorical(["s", None, "l"], ["s", "m", "l"], ordered=True),
        "when": DAYS.tz_localize("Europe/Paris"),
        "month": DAYS.to_period("M"),
        "bin": pd.cut([1, 2, np.nan], 2),
        "wait": pd.to_timedelta([1, None, 3], unit="h"),
    }
).astype({"anything": object})


@pytest.fixture
def again(tmp_path):
    def save_and_load(value, needs=()):
        ltk.save(value, tmp_path / "value.ltk")
        return ltk.load(tmp_path / "value.ltk", needs)

    return save_and_load


@pytest.mark.parametrize(
    "value",
    [
        np.ma.masked_array([1.0, 2.0], [False, True], fill_value=-9),
        np.ma.masked_array(["a", None], [False, True]),
        np.array([1.5, -3], jnp.bfloat16),
        jnp.bfloat16.dtype.type(1.5),
        np.array(["2024-02-29T01:02:03.000000004", "NaT"], "datetime64[ns]"),
        np.array([(1, 2.5)], [("a", ">i2"), ("b", "f4")]),
        np.array([datetime.date(2024, 2, 29), b"\0x\0", pd.NA, pd.NaT, DAYS[0]], object),
        [datetime.datetime(2024, 1, 2, 3, 4, 5, 6), {1}, frozenset("a"), np.dtype("<U3")],
        [float, bool, np.bool_, np.float32, object],
        [
            decimal.Decimal("1.10"),
            datetime.timedelta(1, 2, 3),
            pd.Timedelta(5),
            pd.Period("2024Q1"),
        ],
        pd.Categorical(["b", None], ["b", "a"]),
        collections.OrderedDict(b=1, a=2),
        sklearn.utils.Bunch(a=1),
    ],
    ids=lambda value: type(value).__name__,
)
def test_plain_values(again, value):
    loaded = again(value)
    assert (type(loaded), repr(loaded)) == (type(value), repr(value))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float8_e4m3fn", "int8", "complex64"])
def test_a_jax_array_keeps_its_dtype(again, dtype):
    loaded = again(jax.device_put(np.array([1, 2], dtype)))
    assert (isinstance(loaded, jax.Array), loaded.dtype, loaded.tolist()) == (True, dtype, [1, 2])


def test_keys_and_wide_integers(again, tmp_path):
    assert again(jax.random.key(3)) == jax.random.key(3)
    ltk.save(jax.device_put(np.array([2**40])), tmp_path / "wide.ltk")
    with jax.enable_x64(False):
        assert ltk.load(tmp_path / "wide.ltk").tolist() == [2**40]


@pytest.mark.parametrize("layout", ["bsr", "coo", "csc", "csr", "dia", "dok", "lil"])
@pytest.mark.parametrize("kind", ["array", "matrix"])
def test_a_sparse_matrix_keeps_its_format(again, layout, kind):
    matrix = getattr(scipy.sparse, f"{layout}_{kind}")(np.eye(4, 6, 1, np.float32))
    loaded = again(matrix)
    assert (type(loaded), loaded.dtype, (loaded != matrix).nnz) == (type(matrix), np.float32, 0)


@pytest.mark.parametrize(
    "table",
    [
        MIXED,
        MIXED.set_index(DAYS),
        MIXED.set_index(["size", "small"]),
        MIXED[:0],
        MIXED[[]],
        pd.DataFrame(X[:, :2], columns=["twice", "twice"]),
        pd.DataFrame(X),
    ],
)
def test_pandas(again, table):
    table = table.copy()
    table.attrs["unit"] = "m"
    loaded = again(table)
    pd.testing.assert_frame_equal(loaded, table, check_index_type=True, check_exact=True)
    assert loaded.attrs == {"unit": "m"}
    for _, column in table.items():
        pd.testing.assert_series_equal(again(column), column, check_exact=True)


def test_polars(again):
    pl = pytest.importorskip("polars")
    table = pl.DataFrame(
        {"n": [1, None], "day": [datetime.date(2024, 1, 1), None], "w": ["a", "b"]}
    )
    table = table.cast({"w": pl.Enum(["b", "a"])})
    assert (again(table).schema, again(table).rows()) == (table.schema, table.rows())
    assert again(table["w"]).equals(table["w"], check_dtypes=True, check_names=True)


class Steps(list):
    unit = "m"


@pytest.mark.parametrize(
    "value",
    [
        X.view(np.matrix),
        np.rec.array([(1, 2.0)]),
        np.array(["a"], np.dtypes.StringDType()),
        collections.defaultdict(list),
        collections.Counter("aab"),
        Steps([1]),
        enum.IntEnum("Colour", "RED").RED,
        datetime.datetime(2024, 1, 1, tzinfo=datetime.UTC),
        pd.Series([1j, None], dtype=object),
        DecisionTreeRegressor().fit(X, Y),
        (loop := [], loop.append(loop))[0],
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_cannot_be_kept_whole_is_refused(again, value):
    with pytest.raises(TypeError, match=r"model\['x'\].* which cannot be saved"):
        again({"x": value})


@dataclasses.dataclass
class Doubled:
    value: float
    count: int = dataclasses.field(init=False)

    def __post_init__(self):
        self.value, self.count, self.note = 2 * self.value, 1, "set later"


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    value: float


class MyRegressor(MKLRegressor):
    pass


def test_a_users_objects_keep_all_their_attributes(again):
    mine = MyRegressor(0.5)
    mine.note = "kept"
    loaded = again([Doubled(1.0), Slotted(3), mine], [Doubled, Slotted, MyRegressor])
    assert vars(loaded[0]) == {"value": 2.0, "count": 1, "note": "set later"}
    assert loaded[1] == Slotted(3)
    assert (type(loaded[2]), vars(loaded[2])) == (MyRegressor, vars(mine))


def test_metadata_requests_and_output_settings(again):
    with sklearn.config_context(enable_metadata_routing=True):
        model = (
            MKLRegressor().set_fit_request(sample_weight="w").set_score_request(sample_weight=False)
        )
        scaler = preprocessing.StandardScaler().set_output(transform="pandas").fit(X)
        loaded, loaded_scaler = again([model, scaler])
        for found in (loaded, sklearn.clone(loaded)):
            assert str(found.get_metadata_routing()) == str(model.get_metadata_routing())
    assert isinstance(loaded_scaler.transform(X), pd.DataFrame)


def test_common_steps_of_scikit_learn_load_without_needs(again):
    table = pd.DataFrame(np.where(X > 1.5, np.nan, X), columns=["a", "b", "c"])
    table["word"] = pd.Series(["u", "v", None] * 10, dtype=object)
    numbers = make_pipeline(
        impute.SimpleImputer(add_indicator=True),
        make_union(preprocessing.SplineTransformer(), preprocessing.PolynomialFeatures()),
        preprocessing.QuantileTransformer(n_quantiles=5),
        preprocessing.PowerTransformer(),
        decomposition.PCA(3),
        feature_selection.SelectKBest(feature_selection.f_regression, k=2),
    )
    columns = compose.make_column_transformer(
        (numbers, table.columns[:2]),
        (impute.KNNImputer(), compose.make_column_selector("c")),
        (preprocessing.OneHotEncoder(handle_unknown="ignore", min_frequency=2), ["word"]),
        (preprocessing.OrdinalEncoder(encoded_missing_value=-1), ["word"]),
        (preprocessing.TargetEncoder(), ["word"]),
    )
    grid, scores = {"ridge__alpha": [1, 2]}, ["r2", "neg_mean_squared_error"]
    search = GridSearchCV(
        make_pipeline(columns, Ridge()), grid, cv=KFold(2), scoring=scores, refit="r2"
    )
    search.fit(table, Y)
    assert again(search).score(table, Y) == search.score(table, Y)
    isotonic = IsotonicRegression().fit(X[:, 0], Y)
    assert np.array_equal(again(isotonic).predict(X[:, 0]), isotonic.predict(X[:, 0]))
    for method in ("sigmoid", "isotonic"):
        model = calibration.CalibratedClassifierCV(LogisticRegression(), method=method, cv=2)
        model.fit(X, Y > 1)
        assert np.array_equal(again(model).predict_proba(X), model.predict_proba(X))


def test_another_version_of_a_library_is_warned_of(tmp_path, monkeypatch):
    library = types.SimpleNamespace(__version__="1.0")
    monkeypatch.setitem(sys.modules, "boosting", library)
    booster = type("Booster", (), {"__module__": "boosting.models"})
    ltk.save(booster(), tmp_path / "booster.ltk")
    ltk.save(preprocessing.StandardScaler(), tmp_path / "scaler.ltk")
    library.__version__ = "2.0"
    monkeypatch.setattr("sklearn.base.__version__", "99.0")
    with pytest.warns(UserWarning, match=r"saved with boosting 1\.0, but 2\.0"):
        ltk.load(tmp_path / "booster.ltk", [booster])
    with pytest.warns(InconsistentVersionWarning):
        ltk.load(tmp_path / "scaler.ltk")
