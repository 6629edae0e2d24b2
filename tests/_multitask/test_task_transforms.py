"""The task fits under grad, jvp, vmap and jit, and in float32."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import task_reference as reference
from mkl_reference import CLASSIFIERS, LOSSES
from own_losses import LogCosh, Pinball
from task_reference import MODELS, M, T

import ltk_jax as ltk

slow = pytest.mark.slow
N_STEPS = 6


LOSSES = LOSSES | {"log-cosh": LogCosh(), "pinball": Pinball(0.7)}


def refit_as_new(X, y, task, gamma, **options):
    fitted = ltk.fit_task_features(X, y, task, gamma, **options)
    return ltk.fit_new_tasks(fitted, X, y[::-1], task, gamma, **options)


def along_a_path(name, loss_name, gamma):
    """All that a fit returns, as a function of one step in each of its numeric arguments."""
    loss, (other_X, other_y, other_task) = LOSSES[loss_name], reference.problem(seed=1)
    X, y, task = reference.problem(loss)
    other_y *= not isinstance(loss, CLASSIFIERS)
    if name == "kernel":
        fit, options = ltk.fit_kernel_task_features, {}
    elif name == "new":
        fit, options = refit_as_new, {}
    else:
        fit, options = MODELS[name].fitter, MODELS[name].options

    def outcome(step):
        rows, test_rows = X + step[0] * other_X, other_X[:5]
        if name == "kernel":
            rows, test_rows = (ltk.kernels.gaussian(x, rows, 0.3) for x in (rows, test_rows))

        def moved(value):
            sizes = 1 + step[5] * np.cos(np.arange(T))
            return value * (jnp.outer(sizes, sizes) if np.ndim(value) else sizes[0])

        static = {key: options[key] for key in options if key == "n_clusters" or name == "diagonal"}
        numeric = {key: options[key] for key in options if key not in static}
        result = fit(
            *(rows, y + step[1] * other_y, task, gamma * (1 + step[2])),
            sample_weight=reference.weights() * (1 + step[3] * np.cos(np.arange(M))),
            loss=jax.tree.map(lambda parameter: parameter + step[4], loss),
            fit_intercept=True,
            tol=1e-11 if loss.has_kinks else 1e-14,  # Differences magnify the solver's error.
            **static,
            **jax.tree.map(moved, numeric),
        )
        learned = [getattr(result, key, ()) for key in ("weights", "feature_kernel", "importances")]
        # One task has one class, so the logistic loss fixes its probabilities but no intercept.
        link = jax.nn.sigmoid if loss_name == "logistic" else jnp.asarray
        fields = [result.objective, link(result.predict(test_rows, other_task[:5])), *learned]
        if name != "kernel":
            fields += [result.coef, link(result.intercept)]
        return jnp.concatenate([jnp.ravel(jnp.asarray(x)) for x in fields]), result.gap

    return outcome


def differences(function, step=1e-4):
    moves = step * np.eye(N_STEPS)
    return np.stack([(function(e) - function(-e)) / (2 * step) for e in moves], -1)


def assert_close(ours, expected, tolerance=3e-4):
    np.testing.assert_allclose(ours, expected, atol=tolerance * np.abs(expected).max())


@pytest.mark.parametrize(
    ("name", "loss", "gamma"),
    [
        ("full", "square", 2.0),
        pytest.param("stack", "hinge", 0.5, marks=slow),
        pytest.param("clusters", "logistic", 0.1, marks=slow),
        pytest.param("schatten", "huber", 1.0, marks=slow),
        pytest.param("kernel", "square", 1.0, marks=slow),
        pytest.param("new", "square", 1.0, marks=slow),
        *(
            pytest.param(name, loss, 0.3, marks=slow)
            for name in ("pair", "full", "clusters", "kernel", "new")
            for loss in ("log-cosh", "pinball")
        ),
    ],
)
def test_derivatives_match_finite_differences(name, loss, gamma):
    outcome = along_a_path(name, loss, gamma)

    def with_values(step):
        values, gap = outcome(step)
        return values, (values, gap)

    jacobian = jax.jit(jax.jacrev(with_values, has_aux=True))
    ours, (_, gap) = jacobian(np.zeros(N_STEPS))
    assert gap < 1e-9
    assert_close(ours, differences(lambda step: jacobian(step)[1][0]))
    refused = jacobian(-2 * np.eye(N_STEPS)[2])[0]
    assert np.isnan(refused[:, :3]).all(), "gamma is negative"


@slow
@pytest.mark.parametrize(("name", "loss", "gamma"), [("bounds", "square", 2.0)])
def test_second_derivatives_match_finite_differences(name, loss, gamma):
    outcome, direction = along_a_path(name, loss, gamma), np.cos(np.arange(N_STEPS))

    @jax.jit
    def derivatives(length):
        def slope(length):
            return jax.jvp(lambda s: outcome(s * direction)[0], (length,), (1.0,))

        return jax.jvp(slope, (length,), (1.0,))

    (_, slope), (_, bend) = derivatives(0.0)
    above, below = derivatives(1e-4)[0], derivatives(-1e-4)[0]
    assert_close(slope, (above[0] - below[0]) / 2e-4)
    assert_close(bend, (above[1] - below[1]) / 2e-4)


@slow
def test_derivatives_are_right_at_repeated_and_zero_eigenvalues():
    X, task = np.tile(np.eye(4), (3, 1)), np.repeat(np.arange(3), 4)
    y = np.array([[3.0, 0, 0, 0], [0, 3, 0, 0], [0, 0, 0, 0]]).ravel()

    def outcome(y):
        result = ltk.fit_task_features(X, y, task, 1.0, tol=1e-12)
        return (result.coef, result.feature_kernel, result.features), result

    jacobian = jax.jit(jax.jacrev(outcome, has_aux=True))
    (of_coef, of_kernel, of_features), result = jacobian(y)
    np.testing.assert_allclose(result.importances, [0.5, 0.5, 0, 0], atol=1e-6)
    assert np.isfinite(of_features).all()
    direction = np.cos(np.arange(12))
    above, below = (jacobian(y + step * direction)[1] for step in (1e-3, -1e-3))
    assert_close(of_coef @ direction, (above.coef - below.coef) / 2e-3)
    assert_close(of_kernel @ direction, (above.feature_kernel - below.feature_kernel) / 2e-3)


@slow
def test_a_batch_over_gamma_y_and_task_gives_each_fit_or_its_status():
    X, y, task = reference.problem()
    gammas, bounds = np.array([1e-3, 3, -1, 1, 1]), np.array([0, 0.1, 0, 0, 0.3])
    ys, tasks = y + np.arange(5)[:, None] * X[:, 0], np.stack([task, task[::-1], task, -task, task])

    def fit(y, task, gamma, lower):
        result = ltk.fit_task_features(X, y, task, gamma, T, ltk.tasks.EigenvalueBounds(lower))
        return result, result.predict(X, task)

    results, predictions = jax.jit(jax.vmap(fit))(ys, tasks, gammas, bounds)
    names = [ltk.Status(int(status)).name for status in results.status]
    assert names == ["CONVERGED", "CONVERGED", "BAD_INPUT", "BAD_INPUT", "INFEASIBLE"]
    assert np.isnan(predictions[2:]).all()
    for i in range(2):
        truth = reference.optimum(X, ys[i], tasks[i], gammas[i], reference.bounded(bounds[i], 1))
        np.testing.assert_allclose(results.objective[i], truth, rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "loss"),
    [
        ("pair", "hinge"),
        pytest.param("full", "square", marks=slow),
        pytest.param("clusters", "logistic", marks=slow),
    ],
)
def test_float32_is_kept_and_its_gap_covers_its_error(name, loss):
    (X, y, task), model = reference.problem(LOSSES[loss]), MODELS[name]
    X, options = X.astype(np.float32), {"loss": LOSSES[loss], "fit_intercept": True}
    for gamma in (0.01, 1.0):
        result = model.fit(X, y, task, gamma, **options)
        truth = reference.optimum(X, y, task, gamma, model.penalty, **options)
        assert {leaf.dtype.name for leaf in jax.tree.leaves(result)} == {"float32", "int32", "bool"}
        assert result.lower_bound <= truth <= result.objective * (1 + 1e-6)
        assert result.gap <= 1e-3
    with pytest.warns(ltk.ConvergenceWarning, match="STALLED.*float64"):
        model.fit(X, y, task, 1.0, **options, tol=1e-9)


@pytest.mark.slow
def test_many_columns_keep_d_in_factors_whose_derivatives_are_right():
    X, y, task = reference.problem(sizes=(4, 4, 4), d=40)
    other = np.random.default_rng(1).normal(size=X.shape)

    def read(t):
        fit = ltk.fit_task_features(X + t * other, y, task, 0.5, tol=1e-14)
        return fit.feature_kernel, fit.features[:2], fit.importances

    fit = ltk.fit_task_features(X, y, task, 0.5, tol=1e-14)
    assert max(np.size(leaf) for leaf in jax.tree.leaves(fit)) <= fit.coef.size
    _, lengths, right = np.linalg.svd(fit.coef, full_matrices=False)
    for each in (fit, jax.tree.map(np.asarray, fit)):
        assert_close(each.feature_kernel, right.T * lengths @ right / lengths.sum(), 1e-8)
        assert_close(each.features.T * each.importances @ each.features, each.feature_kernel, 1e-8)
        assert_close(each.features @ each.features.T, np.eye(40), 1e-10)
    slopes = jax.jvp(read, (0.0,), (1.0,))[1]
    for slope, above, below in zip(slopes, read(1e-4), read(-1e-4), strict=True):
        assert_close(slope, (above - below) / 2e-4, 1e-3)
