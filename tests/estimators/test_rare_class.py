"""A rare class in a long table, where a block of random rows would hold hardly any of it."""

import numpy as np
import pytest
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from ltk_jax.estimators import MKLClassifier


@pytest.mark.slow
@pytest.mark.parametrize(
    ("m", "class_weight"), [(12_000, None), (40_000, None), (40_000, "balanced")]
)
def test_its_rows_are_ranked_and_get_their_risk(m, class_weight):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(m + 10_000, 8))
    risk = expit(X[:, 0] + 0.8 * X[:, 1] - 5.6)
    y = rng.random(len(X)) < risk
    model = MKLClassifier(class_weight=class_weight).fit(X[:m], y[:m])
    found = model.predict_proba(X[m:])[:, 1]
    assert model.storage_ == "blocked"
    assert roc_auc_score(y[m:], found) > roc_auc_score(y[m:], risk[m:]) - 0.04
    if class_weight is None:
        riskiest = np.argsort(-found)[:100]
        assert 0.6 < found[riskiest].mean() / risk[m:][riskiest].mean() < 1.7
