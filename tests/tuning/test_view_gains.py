"""Whether a view helps, against refits by hand and on views that cannot."""

import matplotlib
import numpy as np
import pytest
from sklearn.model_selection import KFold, cross_val_predict

import ltk_jax as ltk
from ltk_jax.estimators import MKLClassifier, MKLRegressor, StructuredSparseRegressor
from ltk_jax.tuning import view_gains

matplotlib.use("Agg")
rng = np.random.default_rng(0)
X = rng.normal(size=(60, 3))
Y = X[:, 0] + 0.5 * rng.normal(size=60)
STACK = np.stack([np.outer(x, x) for x in X.T[:2]], axis=-1)


def test_a_gain_is_the_rise_in_the_cross_validated_loss():
    model, cv = MKLRegressor(1.0, kernels="precomputed"), KFold(3)
    gains = view_gains(model, STACK, Y, cv=cv)
    both, second = (
        (cross_val_predict(model, x, Y, cv=cv) - Y) ** 2 for x in (STACK, STACK[..., 1:])
    )
    assert gains["kernel 0"][0] == pytest.approx(np.mean(second - both), rel=1e-3)
    assert [gain > 2 * error for gain, error in gains.values()] == [True, False]
    alone = view_gains(model, STACK[..., :1], Y, cv=cv)["kernel 0"]
    assert alone[0] == pytest.approx(Y.var() - both.mean(), rel=0.15)
    ax = ltk.plot.view_gains({"$a$": (0.1, 0.2), "b": (1.0, 0.1)})
    assert [x.get_text() for x in ax.get_yticklabels()] == ["b", "$a$"]
    with pytest.raises(ValueError, match="needs an MKL estimator"):
        view_gains(StructuredSparseRegressor(), X, Y)


@pytest.mark.slow
def test_views_of_shuffled_labels_have_no_gain():
    model = MKLClassifier(views={"one": [0], "two": [1, 2]})
    draws = (view_gains(model, X, rng.permutation(Y > 0), cv=3).values() for _ in range(10))
    assert sum(gain > 2 * error for gains in draws for gain, error in gains) <= 1
