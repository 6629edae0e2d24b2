"""The link from several classes' scores to their probabilities."""

import numpy as np
from scipy.special import softmax
from sklearn.metrics import log_loss

from ltk_jax._selection.probabilities import Link


def test_rare_classes_stay_rare_where_their_scores_are_noise_and_the_top_score_stays_on_top():
    rng = np.random.default_rng(0)
    truth = softmax(2 * rng.normal(size=(8000, 6)) + [0, 0, 0, -7, -7, -7], axis=1)
    y = 2.0 * rng.multinomial(1, truth) - 1
    scores = 2 * truth - 1 + 0.1 * rng.normal(size=y.shape)
    link = Link.fit(scores[:4000], y[:4000], np.ones(4000), np.inf, False, True)
    found = np.exp(link.log_probabilities(scores[4000:]))
    truth, labels = truth[4000:], y[4000:].argmax(axis=1)
    np.testing.assert_array_equal(found.argmax(axis=1), scores[4000:].argmax(axis=1))
    assert found[:, 3:].mean() < 2 * truth[:, 3:].mean()
    assert log_loss(labels, found) < 1.06 * log_loss(labels, truth)
