"""Random combinations of options: each works, or is refused for the reason that is foreseen."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

import ltk_jax as ltk
from ltk_jax import estimators, kernels
from ltk_jax.constraints import Box, Groups, Wedge

rng = np.random.default_rng(6)
TABLE = pd.DataFrame(rng.normal(size=(45, 4)), columns=list("abcd"))
SIGNAL = TABLE["a"].to_numpy() + np.sin(2 * TABLE["b"].to_numpy())
TARGETS = {
    "Classifier": [SIGNAL > 0, np.array(["x", "y", "z"])[np.digitize(SIGNAL, [-0.5, 0.5])]],
    "Regressor": [SIGNAL, np.column_stack([SIGNAL, TABLE["c"]])],
}
SHARED = {"alpha": [0.03, 0.3, 3], "fit_intercept": [True, False], "tol": [None, 1e-4]}
OPTIONS = {
    "Classifier": {
        "loss": ["hinge", "squared_hinge", "logistic", "square"],
        "class_weight": [None, "balanced"],
    },
    "Regressor": {
        "loss": ["square", ltk.losses.Huber(0.5), ltk.losses.EpsilonInsensitive(0.1)] * 2
        + ["hinge"]
    },
    "MKL": {
        "kernels": [[kernels.Linear(), kernels.Matern(1.0)], kernels.Laplacian([0.3, 1])],
        "views": [[["a", "b"], "c"], {"left": slice(2), "right": [2, 3]}],
        "scale": [True, False],
        "p": [1, 1, 1, 2, np.inf, None],
        "constraint": [None, Wedge(), Box(0.05, 0.6), Groups([0, 0, 1, 1])],
        "squared": [True, True, False],
        "n_components": [None, None, 8],
        "approximation": ["nystroem", "fourier"],
        "memory_budget": [None, None, "0.5MB", "0.5MB", "1kB"],
    },
    "ContinuousKernel": {
        "family": ["gaussian", "laplacian", kernels.GaussianFamily(0.01, 10)],
        "blocks": [None, [0, 0, 1, 1]],
        "random_state": [None, 3],
    },
    "StructuredSparse": {
        "alpha": [None, 0.3, 3],
        "constraint": [None, Wedge(), Box(0.05, 0.6), Groups([0, 0, 1, 1]), Groups([0, 1])],
        "squared": [True, False],
    },
    "MultiTask": {
        "structure": [
            *("full", "diagonal", "common", "clusters"),
            ltk.tasks.Schatten(2),
            np.stack([np.ones((3, 3)), np.eye(3)]),
        ],
        "task_column": ["site"],
        "n_clusters": [2, 2, 5],
    },
}
DRAWS = {"MKL": 12, "ContinuousKernel": 2, "StructuredSparse": 7, "MultiTask": 5}


def foreseen_refusals(options):
    """A phrase from the message for each thing that is wrong with the options."""
    get, constraint = options.get, options.get("constraint")
    is_sparse = "constraint" in options and "p" not in options
    reasons = {
        "loss must be": "class_weight" not in options and get("loss") == "hinge",
        "leave p at 1": get("p", 1) != 1 and not get("squared"),
        "p=None drops the ball": get("p", 1) is None and not isinstance(constraint, Box),
        "memory budget": get("memory_budget") == "1kB",
        "no random Fourier features": get("n_components")
        and get("approximation") == "fourier"
        and isinstance(get("kernels"), list),
        "drop blocks": get("blocks") and not isinstance(get("family"), str),
        "cone": is_sparse and get("squared") and isinstance(constraint, Box),
        "Groups has 2 labels": isinstance(constraint, Groups) and len(constraint.labels) == 2,
        "only 3 tasks": str(get("structure")) == "clusters" and get("n_clusters") == 5,
    }
    return [phrase for phrase, applies in reasons.items() if applies]


@pytest.mark.slow
@pytest.mark.parametrize("role", TARGETS)
@pytest.mark.parametrize(
    ("family", "seed"), [(family, seed) for family, count in DRAWS.items() for seed in range(count)]
)
def test_a_combination_works_or_is_refused_with_the_reason(family, role, seed, tmp_path):
    random = np.random.default_rng([seed, len(family), len(role)])
    choices = SHARED | OPTIONS[role] | OPTIONS[family]
    options = {name: values[random.integers(len(values))] for name, values in choices.items()}
    model = clone(getattr(estimators, family + role)(**options))
    X = TABLE.assign(site=list("pqr") * 15) if family == "MultiTask" else TABLE
    y, weight = TARGETS[role][random.integers(2)], random.integers(3, size=45)
    if reasons := foreseen_refusals(options):
        with pytest.raises((ValueError, MemoryError), match="|".join(reasons)):
            model.fit(X, y, weight)
        return

    predictions = model.fit(X, y, weight).predict(X)
    assert model.gap_ <= (options["tol"] or 1e-6)
    assert predictions.shape == y.shape
    assert len(model.weights_) == len(set(model.weight_names_))
    # The loss of the public predictions cannot exceed the objective, nor that of predicting 0.
    training = clone(model)._read_training(X, y, weight)
    scores = getattr(model, "decision_function", model.predict)(X)
    loss, null = (np.sum(training.weight @ model._loss()(training.y, z)) for z in (scores, 0))
    assert loss <= np.sum(model.result_.objective) * (1 + 1e-9)
    assert loss < null
    ltk.save(model, tmp_path / "model")
    for copy in ltk.load(tmp_path / "model"), pickle.loads(pickle.dumps(model)):
        assert np.array_equal(copy.predict(X), predictions)
