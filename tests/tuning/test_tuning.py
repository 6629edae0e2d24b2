"""Paths, cross-validation, leave-one-out and tuning by gradient, against plain refits."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import tqdm
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import KFold, cross_val_score

import ltk_jax as ltk
from ltk_jax import tuning
from ltk_jax.estimators import (
    ContinuousKernelRegressor,
    MKLClassifier,
    MKLRegressor,
    MultiTaskRegressor,
    StructuredSparseClassifier,
    StructuredSparseRegressor,
)
from ltk_jax.kernels import Gaussian

rng = np.random.default_rng(2)
X = rng.normal(size=(42, 5))
Y = np.sin(2 * X[:, 0]) + X[:, 1] + 0.3 * rng.normal(size=42)
GRAMS = np.stack([rbf_kernel(X[:, [j]], gamma=0.5) for j in range(5)])
GAMMAS, FOLDS, TASK = [0.1, 30, 1], KFold(3), np.arange(42) % 4


def test_a_path_gives_the_cold_fits_in_the_order_asked():
    found = tuning.path(ltk.fit_mkl, GAMMAS, GRAMS, Y, fit_intercept=True)
    assert found.gammas.tolist() == GAMMAS
    for gamma, fit in zip(GAMMAS, found.fits, strict=True):
        cold = ltk.fit_mkl(GRAMS, Y, gamma, fit_intercept=True)
        np.testing.assert_allclose(fit.objective, cold.objective, rtol=2e-6)


def test_a_dense_path_takes_fewer_iterations_than_cold_fits():
    gammas = np.geomspace(10, 0.1, 20)
    warm = tuning.path(ltk.fit_mkl, gammas, GRAMS, Y, fit_intercept=True).fits
    cold = [ltk.fit_mkl(GRAMS, Y, gamma, fit_intercept=True) for gamma in gammas]
    assert sum(fit.n_iter for fit in warm) < sum(fit.n_iter for fit in cold)


@pytest.mark.slow
def test_an_estimators_path_gives_separate_models():
    model = MKLRegressor()
    fits = tuning.path(model, GAMMAS, X, Y).fits
    assert not hasattr(model, "n_features_in_")
    for alpha, fit in zip(GAMMAS, fits, strict=True):
        assert fit.alpha == alpha
        np.testing.assert_allclose(
            fit.predict(X), MKLRegressor(alpha).fit(X, Y).predict(X), atol=3e-3
        )


def test_cross_validation_equals_refitting_on_slices():
    weight = rng.uniform(0.5, 2, 42)
    found = tuning.cross_validate(
        ltk.fit_mkl, GAMMAS, GRAMS, Y, cv=FOLDS, sample_weight=weight, fit_intercept=True
    )
    bound = functools.partial(ltk.fit_mkl, sample_weight=weight, fit_intercept=True)
    assert np.array_equal(
        tuning.cross_validate(bound, GAMMAS, GRAMS, Y, cv=FOLDS).errors, found.errors
    )
    for (fold, (a, b)), (j, gamma) in itertools.product(
        enumerate(FOLDS.split(X)), enumerate(GAMMAS)
    ):
        fit = ltk.fit_mkl(
            GRAMS[:, a][:, :, a], Y[a], gamma, sample_weight=weight[a], fit_intercept=True
        )
        error = np.average((fit.predict(GRAMS[:, b][:, :, a]) - Y[b]) ** 2, weights=weight[b])
        np.testing.assert_allclose(found.errors[fold, j], error, rtol=3e-3)
    assert found.best_gamma == GAMMAS[found.errors.mean(axis=0).argmin()]
    whole = ltk.fit_mkl(GRAMS, Y, found.best_gamma, sample_weight=weight, fit_intercept=True)
    np.testing.assert_allclose(found.best.coef, whole.coef)


@pytest.mark.parametrize(
    ("model", "data"),
    [(functools.partial(ltk.fit_mkl, fit_intercept=True), (GRAMS, Y)), (MKLRegressor(), (X, Y))],
    ids=["function", "estimator"],
)
def test_later_folds_compile_nothing(model, data, caplog):
    tuning.cross_validate(model, GAMMAS, *data, cv=[(np.arange(30), np.arange(30, 42))])
    with jax.log_compiles():
        tuning.cross_validate(model, [2, 0.2], *data, cv=5)
        assert "Compiling" not in caplog.text
        jax.jit(lambda x: -x)(1.0)
        assert "Compiling" in caplog.text


@pytest.mark.parametrize(
    ("model", "table"),
    [
        (MKLRegressor(), X),
        (StructuredSparseRegressor(), X),
        (MultiTaskRegressor(task_column=0), np.column_stack([TASK, X])),
        pytest.param(ContinuousKernelRegressor(), X, marks=pytest.mark.slow),
    ],
    ids=lambda value: type(value).__name__,
)
def test_an_estimators_folds_are_scikit_learns(model, table):
    found = tuning.cross_validate(model, [3, 0.5], table, Y, cv=FOLDS)
    scores = cross_val_score(
        model.set_params(alpha=0.5), table, Y, cv=FOLDS, scoring="neg_mean_squared_error"
    )
    np.testing.assert_allclose(found.errors[:, 1], -scores, rtol=1e-2)
    assert found.best.alpha == found.best_gamma


@pytest.mark.parametrize(
    "model",
    [
        StructuredSparseClassifier(class_weight="balanced"),
        pytest.param(MKLClassifier(), marks=pytest.mark.slow),
    ],
)
def test_nothing_is_learned_from_held_out_rows_and_class_weights_stay_out_of_the_error(model):
    labels, (train, test) = np.quantile(Y, 0.7) < Y, next(FOLDS.split(X))
    table = np.where(np.arange(len(X))[:, None] % 7 == 0, np.nan, X)
    found = tuning.cross_validate(model, [0.5], table, labels, cv=[(train, test)])
    alone = model.set_params(alpha=0.5).fit(table[train], labels[train])
    losses = alone._loss()(np.where(labels[test], 1, -1), alone.decision_function(table[test]))
    assert found.errors[0, 0] == pytest.approx(np.mean(np.asarray(losses)), rel=1e-3)


def test_misclassification_is_one_less_the_accuracy():
    labels = np.array(list("abc"))[np.digitize(Y, [-0.5, 0.5])]
    found = tuning.cross_validate(
        MKLClassifier(), [1], X, labels, cv=FOLDS, error=tuning.misclassified
    )
    accuracy = cross_val_score(MKLClassifier(1), X, labels, cv=FOLDS)
    np.testing.assert_allclose(found.errors[:, 0], 1 - accuracy)


def test_folds_are_stratified_by_task():
    task, seen = np.repeat([0, 1, 2], 14), []

    def fit(X, y, task, gamma, *, sample_weight=None, init=None):
        if sample_weight is not None:
            seen.append(np.bincount(task, sample_weight).tolist())
        return ltk.fit_task_features(X, y, task, gamma, sample_weight=sample_weight, init=init)

    tuning.cross_validate(fit, [1], X, Y, task, cv=7)
    assert seen == [[12, 12, 12]] * 7


def test_the_progress_bar_can_be_turned_off(capsys, monkeypatch):
    bar = tqdm.tqdm
    monkeypatch.setattr(tqdm, "tqdm", lambda **options: bar(**options | {"delay": 0}))
    tuning.path(MKLRegressor(), GAMMAS, X, Y, progress=False)
    assert capsys.readouterr().err == ""
    tuning.path(MKLRegressor(), GAMMAS, X, Y)
    assert "3/3" in capsys.readouterr().err


@pytest.mark.parametrize("fit_intercept", [False, True])
def test_leave_one_out_equals_refitting(fit_intercept):
    gram, y = GRAMS[0] + GRAMS[1], np.column_stack([Y, X[:, 2]])
    weight, gammas = np.arange(42) % 4 * 0.5, [1e-4, 2]
    found = tuning.leave_one_out(gram, y, gammas, sample_weight=weight, fit_intercept=fit_intercept)
    for (j, gamma), row in itertools.product(enumerate(gammas), range(42)):
        kept = np.flatnonzero((weight > 0) & (np.arange(42) != row))
        system = np.zeros((len(kept) + 1, len(kept) + 1))
        system[:-1, :-1] = gram[np.ix_(kept, kept)] + np.diag(gamma / weight[kept])
        system[-1, :-1] = system[:-1, -1] = fit_intercept
        system[-1, -1] = not fit_intercept
        solution = np.linalg.solve(system, np.vstack([y[kept], [0, 0]]))
        np.testing.assert_allclose(found[j, row], [*gram[row, kept], 1] @ solution, atol=1e-6)


def leave_one_out_error(params):
    scaled = X * jnp.sqrt(params["rates"])
    gram = ltk.kernels.gaussian(scaled, scaled, 1.0)
    return jnp.mean((tuning.leave_one_out(gram, Y, params["gamma"], fit_intercept=True) - Y) ** 2)


@pytest.mark.slow
def test_gradients_beat_a_grid_of_six_parameters_in_fewer_fits():
    error = jax.jit(leave_one_out_error)
    grid = [
        float(error({"gamma": gamma, "rates": jnp.array(rates)}))
        for gamma, *rates in itertools.product([0.01, 0.1, 1], repeat=6)
    ]
    tuned = tuning.tune(error, {"gamma": 0.1, "rates": np.full(5, 0.1)})
    assert tuned.error < min(grid)
    assert len(tuned.history) <= 30 < len(grid)
    assert tuned.error == pytest.approx(error(tuned.params))
    assert np.argmax(tuned.params["rates"]) == 0  # the one column with a curved effect


@pytest.mark.parametrize("optimizer", [None, optax.adam(0.5)])
def test_descent_steps_back_from_where_the_error_is_undefined(optimizer):
    def error(x):
        return jnp.where(x > 2.2, jnp.nan, jnp.log(x / 2) ** 2)

    tuned = tuning.tune(error, 1.0, optimizer=optimizer, max_evaluations=60)
    assert np.isinf(tuned.history).any()
    assert tuned.params == pytest.approx(2, rel=0.05)


@pytest.mark.slow
def test_an_estimator_is_tuned_in_alpha_and_its_rates():
    model = MKLRegressor(10.0, kernels=[Gaussian([0.01, 20])])
    with jax.enable_x64(False):
        tuned = tuning.tune_estimator(model, X, Y, cv=FOLDS, max_evaluations=8)
    scores = cross_val_score(tuned.best, X, Y, cv=FOLDS, scoring="neg_mean_squared_error")
    assert tuned.error == pytest.approx(-scores.mean(), rel=1e-2)
    assert tuned.error < 0.8 * tuned.history[0]
    assert tuned.best.kernels[0].omega[0] != 0.01
    assert (model.alpha, model.kernels[0].omega) == (10.0, [0.01, 20])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tuning.path(ltk.fit_mkl, GRAMS, Y, GAMMAS), "gammas, the second argument"),
        (lambda: tuning.path(ltk.fit_mkl, [1, 0], GRAMS, Y), "positive"),
        (lambda: tuning.path(ltk.fit_mkl, [1], GRAMS, Y, 1.0), "set for each fit"),
        (lambda: tuning.path(MKLRegressor, [1], X, Y), "model must be an estimator"),
        (lambda: tuning.path(MKLRegressor(), [1], X, Y, p=2), "Set its other options on it"),
        (
            lambda: tuning.cross_validate(MKLRegressor(), [1], X, Y, cv=[([0, 1], [])]),
            "two parts each have rows",
        ),
        (
            lambda: tuning.cross_validate(MKLRegressor(), [1], X, Y, error=lambda y, z: 1.0),
            "a value for each of the 42 rows",
        ),
        (lambda: tuning.leave_one_out(-GRAMS[0], Y, 1), "positive semidefinite"),
        (lambda: tuning.leave_one_out(GRAMS[0], Y, -1), "gamma must be positive"),
        (lambda: tuning.tune(jnp.sum, [1.0, -1.0]), "zero or more"),
        (lambda: tuning.tune(lambda x: x * jnp.nan, 1.0), "at the initial params"),
        (lambda: tuning.tune_estimator(ltk.fit_mkl, X, Y), "use tune"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_misuse_is_explained(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "y", "fill"),
    [
        (ltk.losses.Square(), Y, 1e300),
        (ltk.losses.Cox(), np.c_[np.exp(Y), np.arange(42) % 3 > 0], [1e6, 1]),
    ],
)
def test_a_row_of_no_weight_is_absent_from_the_error(loss, y, fill):
    options = {"loss": loss, "sample_weight": np.arange(42) > 0, "cv": FOLDS}
    (filled := y.copy())[0] = fill
    found, expected = (
        tuning.cross_validate(ltk.fit_sparse, [1], X, x, **options).errors for x in (filled, y)
    )
    np.testing.assert_allclose(found, expected, rtol=1e-4)


def test_a_row_of_no_weight_need_not_be_part_of_a_kernel():
    weight, filled = np.arange(42) > 0, GRAMS[0].copy()
    filled[0] = filled[:, 0] = -7
    found, expected = (
        tuning.leave_one_out(gram, Y, 0.1, sample_weight=weight) for gram in (filled, GRAMS[0])
    )
    np.testing.assert_allclose(found[1:], expected[1:])


@pytest.mark.slow
def test_a_blocked_kernel_is_cross_validated_and_refused_where_a_matrix_is_needed():
    blocked = ltk.operators.blocked(kernel := Gaussian(0.5), X)  # One leaf makes it exact.
    found, expected = (
        tuning.cross_validate(ltk.fit_kernel, GAMMAS, gram, Y, cv=FOLDS).errors
        for gram in (blocked, kernel(X))
    )
    np.testing.assert_allclose(found, expected, rtol=1e-5)
    for criterion in (tuning.leave_one_out, tuning.log_marginal_likelihood):
        with pytest.raises(ValueError, match="gram must be a rectangular array"):
            criterion(blocked, Y, 0.1)
