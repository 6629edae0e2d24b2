"""Planted clusters, new tasks, and tasks in the space of a kernel."""

import numpy as np
import pytest
import task_reference as reference
from mkl_reference import LOSSES, assert_certifies
from task_reference import MODELS, D, M, T

import ltk_jax as ltk

pytestmark = pytest.mark.lengthy

slow = pytest.mark.slow


def rows_for(coef, n_rows, rng, noise):
    task = np.repeat(np.arange(len(coef)), n_rows)
    X = rng.normal(size=(len(task), coef.shape[1]))
    return X, np.sum(X * coef[task], axis=1) + noise * rng.normal(size=len(task)), task


def test_planted_clusters_are_recovered_from_fewer_rows_than_columns():
    labels = np.arange(30) % 3
    for seed in range(5):
        rng = np.random.default_rng(seed)
        coef = rng.normal(size=(3, 20))[labels] + 0.1 * rng.normal(size=(30, 20))
        result = ltk.fit_task_clusters(*rows_for(coef, 15, rng, noise=0.5), 0.1, n_clusters=3)
        assert result.clusters().tolist() == labels.tolist()

    # The matrix over tasks is in its set, and gives the penalty that was minimised.
    kernel, centred = result.task_kernel(), result.coef - result.coef.mean(axis=0)
    values = np.linalg.eigvalsh(kernel)
    assert 0.01 - 1e-9 <= values[0] < values[-1] <= 1 + 1e-9
    np.testing.assert_allclose(values.sum(), 1 + 29 * 0.01 + 2 * 0.99)
    np.testing.assert_allclose(
        np.vdot(centred, np.linalg.solve(kernel, centred)),
        np.vdot(centred.T, np.linalg.solve(result.feature_kernel, centred.T)),
    )


def test_new_tasks_with_three_rows_do_better_with_the_learned_features():
    rng = np.random.default_rng(0)
    coef = rng.normal(size=(100, 2)) @ rng.normal(size=(2, 12))
    fitted = ltk.fit_task_features(*rows_for(coef[:50], 10, rng, noise=0.3), gamma=0.1)
    X, y, task = rows_for(coef[50:], 3, rng, noise=0.3)
    new, rows, targets = ltk.fit_new_tasks(fitted, X, y, task, 0.1), X.reshape(50, 3, 12), y

    def ridge(kernel, gamma, mean):
        residuals = (targets - X @ mean).reshape(50, 3, 1)
        c = np.linalg.solve(rows @ kernel @ rows.mT + gamma * np.eye(3), residuals)
        return mean + (c.mT @ rows)[:, 0] @ kernel

    def error(estimate):
        return np.mean((estimate - coef[50:]) ** 2)

    mean = np.mean(fitted.coef, axis=0)
    np.testing.assert_allclose(new.coef, ridge(fitted.feature_kernel, 0.1, mean), atol=0.02)
    best_alone = min(
        error(ridge(np.eye(12), gamma, 0 * mean)) for gamma in np.geomspace(1e-3, 100, 11)
    )
    assert error(new.coef) < best_alone / 4


@slow
@pytest.mark.parametrize("name", ["pair", "stack", "clusters"])
def test_a_new_task_is_ridge_regression_around_what_was_learned(name):
    X, y, task = reference.problem()
    y, (new_X, new_y, _) = y + X @ [1, -2, 0.5, 0], reference.problem(seed=1, sizes=[3])
    fitted, grown = MODELS[name].fit(X, y, task, 0.5, tol=1e-12), None
    if name == "clusters":
        mean, covariance = fitted.coef.mean(axis=0), fitted.feature_kernel
    else:
        pair = np.stack([np.ones((T + 1, T + 1)), np.eye(T + 1)])
        grown = reference.stack(T + 1) if name == "stack" else None
        kernel = np.tensordot(fitted.weights, pair if grown is None else grown, 1)
        gain = np.linalg.pinv(kernel[:T, :T]) @ kernel[:T, T]
        mean, covariance = gain @ fitted.coef, (kernel[T, T] - gain @ kernel[:T, T]) * np.eye(D)
        if name == "pair":  # the common vector is held fixed, so it adds no variance
            covariance = fitted.weights[1] * np.eye(D)
    new = ltk.fit_new_tasks(fitted, new_X, new_y, [0] * 3, 0.5, task_kernels=grown, tol=1e-12)
    c = np.linalg.solve(new_X @ covariance @ new_X.T + 0.5 * np.eye(3), new_y - new_X @ mean)
    np.testing.assert_allclose(new.coef[0], mean + covariance @ new_X.T @ c, atol=1e-5)
    np.testing.assert_allclose(new.objective, 0.5 * c @ (new_y - new_X @ mean), rtol=1e-6)


@pytest.mark.parametrize(
    "name", ["full", *(pytest.param(x, marks=slow) for x in ("stack", "kernel"))]
)
def test_a_new_task_starts_from_the_typical_task_and_follows_its_rows(name):
    (X, noise, task), (new_X, *_) = reference.problem(rank=0), reference.problem(seed=1)
    y, expected, options = 50 + X[:, 0] + noise / 10, 50.02 + new_X[:, 0], {}
    if name == "kernel":
        X, new_X, fit = X @ X.T, new_X @ X.T, ltk.fit_kernel_task_features
    else:
        X, new_X, fit = X + 2000, new_X + 2000, MODELS[name].fit
        options = {"task_kernels": reference.stack(T + 2)} if name == "stack" else {}
    fitted = fit(X, y, task, 0.1, sample_weight=reference.weights(), fit_intercept=True)

    def predictions(y, weight):
        arguments = new_X[:5], y[:5], [0] * 5, 0.1, 2
        new = ltk.fit_new_tasks(fitted, *arguments, sample_weight=[weight] * 5, **options)
        again = ltk.fit_new_tasks(
            fitted, *arguments, sample_weight=[weight] * 5, init=new, **options
        )
        assert again.n_iter == 0
        return new.predict(new_X, 0)

    np.testing.assert_allclose(predictions(0 * y + 1e20, 0), expected, atol=0.1)
    np.testing.assert_allclose(predictions(expected, 1), expected, atol=0.1)
    np.testing.assert_allclose(predictions(expected + 30, 1), expected + 30, atol=0.1)


@slow
@pytest.mark.parametrize("loss", ["logistic", "hinge"])
def test_a_new_classifier_keeps_the_typical_intercept_until_it_has_rows(loss):
    rng, options = np.random.default_rng(0), {"loss": LOSSES[loss]}
    X, y, task = rows_for(np.tile([2.0, 0], (20, 1)), 30, rng, noise=1)
    fitted = ltk.fit_task_features(
        X + 100, np.sign(y - 2), task, 0.1, fit_intercept=True, **options
    )
    rows = 100 + np.array([[0.5, 0], [1.5, 0]])
    for m, signs in ((0, [-1, 1]), (30, [1, 1])):
        new = ltk.fit_new_tasks(fitted, X[:m] + 100, np.sign(y[:m] + 1), task[:m], 0.1, **options)
        assert np.sign(new.predict(rows, 0)).tolist() == signs


def test_shared_features_of_a_kernel_match_cvxpy_on_its_explicit_features():
    X, y, task = reference.problem()
    features = np.c_[X, X**2, np.sin(X[:, 0])] / 2
    gram, options = features @ features.T, {"sample_weight": reference.weights()}
    result = ltk.fit_kernel_task_features(gram, y, task, 2.0, **options)
    truth = reference.optimum(features, y, task, 2.0, reference.trace_norm, **options)
    assert_certifies(result, truth, slack=5e-8)
    loss = options["sample_weight"] @ (y - result.predict(gram, task)) ** 2
    singular = np.linalg.svd(result.coef @ features, compute_uv=False)
    np.testing.assert_allclose(loss + 2 * singular.sum() ** 2, result.objective)
    np.testing.assert_allclose(result.importances, singular / singular.sum(), atol=1e-7)
    used = result.features[result.importances > 0]
    np.testing.assert_allclose(used @ gram @ used.T, np.eye(len(used)), atol=1e-9)
    assert ltk.fit_kernel_task_features(gram, y, task, 2.0, **options, init=result).n_iter == 0
    bound = ltk.dual.kernel_task_features_lower_bound(
        gram, y, task, 2.0, result.dual_coef, **options
    )
    np.testing.assert_allclose(bound, result.lower_bound)

    for change, message in [
        ({"gram": -gram}, "not symmetric and positive semidefinite"),
        ({"gram": X}, "use fit_task_features"),
        ({"structure": "diagonal"}, "a kernel has none"),
    ]:
        with pytest.raises(ValueError, match=message):
            ltk.fit_kernel_task_features(**{"gram": gram} | change, y=y, task=task, gamma=1.0)


@slow
def test_products_of_views_and_task_kernels_are_learned_by_fit_mkl():
    (X, y, task), (test_X, _, test_task) = reference.problem(), reference.problem(seed=1)
    noise, kernels = np.random.default_rng(5).normal(size=(2, M, 1)) / 10, reference.stack()
    views = [X @ X.T, noise[0] @ noise[0].T]
    result = ltk.fit_mkl(ltk.tasks.product_kernels(views, task, kernels), y, 0.5, tol=1e-10)
    assert not result.weights.reshape(2, 4)[1].any()
    truth = reference.optimum(X, y, task, 0.5, reference.mixture(kernels))
    assert_certifies(result, truth, slack=5e-8)

    linear = ltk.fit_task_mixture(X, y, task, 0.5, task_kernels=kernels, tol=1e-10)
    test_views = [test_X @ X.T, noise[1] @ noise[0].T]
    stack = ltk.tasks.product_kernels(test_views, task, kernels, test_task=test_task)
    np.testing.assert_allclose(result.predict(stack), linear.predict(test_X, test_task), atol=1e-3)
