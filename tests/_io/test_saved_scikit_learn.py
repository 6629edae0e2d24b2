"""Every estimator of the scikit-learn modules that docs/saving.md lists is saved, and loads."""

import inspect
import re
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
from sklearn import linear_model
from sklearn.base import is_classifier
from sklearn.experimental import enable_halving_search_cv, enable_iterative_imputer  # noqa: F401
from sklearn.preprocessing import StandardScaler
from sklearn.utils import all_estimators, get_tags

import ltk_jax as ltk

pytestmark = pytest.mark.filterwarnings("ignore")
MANUAL = (Path(__file__).parents[2] / "docs" / "saving.md").read_text(encoding="utf-8")
LISTED = re.findall(r"`(\w+)`", re.search(r"load by themselves:(.*?)\.", MANUAL, re.DOTALL)[1])
CLASSES = {name: cls for name, cls in all_estimators() if cls.__module__.split(".")[1] in LISTED}

rng = np.random.default_rng(0)
X = rng.integers(1, 5, size=(40, 3)).astype(float)
LABELS = (X[:, 0] + rng.normal(size=40) > 2.5) + 1
REQUIRED = {
    "steps": [("scale", StandardScaler()), ("fit", linear_model.Ridge())],
    "transformers": [("scale", StandardScaler(), [0, 1])],
    "transformer_list": [("scale", StandardScaler())],
    "param_grid": {"C": [0.1, 1]},
    "param_distributions": {"C": [0.1, 1]},
    "dictionary": np.eye(3),
}
METHODS = ["predict", "predict_proba", "decision_function", "transform", "score_samples"]


def reloaded(model, folder):
    ltk.save(model, folder / "model.ltk")
    return ltk.load(folder / "model.ltk")


def fitted(name):
    cls = CLASSES[name]
    parameters = inspect.signature(cls).parameters
    options = {key: value for key, value in REQUIRED.items() if key in parameters}
    if "estimator" in parameters and re.search("Classifier|Search|RFE|Select", name):
        options["estimator"] = linear_model.LogisticRegression()
    elif "estimator" in parameters:
        options["estimator"] = linear_model.LinearRegression()
    model = cls(**options)
    tags = get_tags(model)
    y = LABELS if is_classifier(model) or "Search" in name else LABELS * 1.0
    y = y if tags.target_tags.single_output else np.c_[y, y[::-1]]
    if name.endswith(("LabelBinarizer", "LabelEncoder")):
        labels = [[1, 2], [2]] if name.startswith("Multi") else y
        return model.fit(labels), labels
    rows = X[:, 0] if name == "IsotonicRegression" else X @ X.T if "Centerer" in name else X
    return model.fit(rows, y), rows


def dense(array):
    return array.toarray() if scipy.sparse.issparse(array) else array


def test_the_manual_lists_the_modules():
    assert {"SGDClassifier", "PoissonRegressor", "KNNImputer", "Pipeline", "PCA"} < set(CLASSES)


@pytest.mark.parametrize("name", CLASSES)
def test_it_gives_the_same_after_loading(name, tmp_path):
    model, rows = fitted(name)
    loaded = reloaded(model, tmp_path)
    assert vars(loaded).keys() == vars(model).keys()
    methods = [method for method in METHODS if hasattr(model, method)]
    assert methods
    for method in methods:
        found, expected = (dense(getattr(x, method)(rows)) for x in (loaded, model))
        np.testing.assert_allclose(found, expected, atol=1e-12)


@pytest.mark.parametrize("loss", linear_model.SGDClassifier.loss_functions)
def test_stochastic_descent_goes_on_where_it_stopped(loss, tmp_path):
    model = linear_model.SGDClassifier(loss=loss, epsilon=0.3, random_state=0).fit(X, LABELS)
    loaded = reloaded(model, tmp_path)
    assert loaded._loss_function_.__reduce__() == model._loss_function_.__reduce__()
    found, expected = (x.partial_fit(X, LABELS).coef_ for x in (loaded, model))
    np.testing.assert_array_equal(found, expected)


def test_a_tweedie_model_keeps_its_power(tmp_path):
    model = linear_model.TweedieRegressor(power=1.5).fit(X, LABELS)
    assert reloaded(model, tmp_path).score(X, LABELS) == model.score(X, LABELS)
