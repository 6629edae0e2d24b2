"""A rare class among many other rows, of which a random block would hold hardly any."""

import numpy as np
import pytest
from scipy.special import expit, logit
from sklearn.metrics import roc_auc_score

from ltk_jax._selection.probabilities import Link
from ltk_jax.estimators import MKLClassifier

pytestmark = pytest.mark.lengthy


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


@pytest.mark.parametrize("m", [1500, pytest.param(3000, marks=pytest.mark.slow)])
def test_some_twenty_cases_show_an_interaction(m):
    rng, areas = np.random.default_rng(0), []
    for _ in range(3):
        X = rng.normal(size=(m + 4000, 4))
        risk = expit(1.5 * X[:, 0] * X[:, 1] + np.log(6 / m))
        y = rng.random(m) < risk[:m]
        found = MKLClassifier().fit(X[:m], y).decision_function(X[m:])
        labels, weight = np.repeat([1, 0], 4000), np.r_[risk[m:], 1 - risk[m:]]
        areas.append(roc_auc_score(labels, np.tile(found, 2), sample_weight=weight))
    assert np.mean(areas) > 0.8


def test_a_row_that_is_riskier_than_any_held_out_gets_higher_odds():
    rng = np.random.default_rng(0)
    x = rng.normal(size=20_000)
    y = np.where(rng.random(len(x)) < expit(x - 5.5), 1.0, -1.0)
    scores = np.polyval(line := np.polyfit(x, y, 1), x)
    link = Link.fit(scores, y, np.ones(len(y)), np.inf, False, True)
    far = np.array([2.0, 3, 4])
    np.testing.assert_allclose(
        logit(np.exp(link.log_probabilities(np.polyval(line, far))[:, 1])), far - 5.5, atol=0.6
    )
