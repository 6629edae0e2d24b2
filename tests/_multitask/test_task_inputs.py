"""What the task fits refuse, and the pieces in `ltk_jax.tasks` and under the solver."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import task_reference as reference
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import brentq
from task_reference import D, M, T

import ltk_jax as ltk
from ltk_jax import tasks
from ltk_jax._multitask.layout import TaskLayout
from ltk_jax._multitask.rows import TaskRows
from ltk_jax._multitask.spectra import BoundedSpectrum, SimplexSpectrum

X, Y, TASK = reference.problem()
GOOD = {"X": X, "y": Y, "task": TASK, "gamma": 1.0}


def first(array, value):
    return np.concatenate([np.full_like(array[:1], value, float), array[1:]])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"task": first(TASK, -1)}, "task holds -1, which is negative"),
        ({"task": first(TASK, 0.5)}, "task holds 0.5, which is not a whole number"),
        ({"task": first(TASK, np.nan)}, "task holds nan, which is not a whole number"),
        ({"task": TASK + 10**9}, "looks like identifiers"),
        ({"task": np.array(list("abcdef"))[TASK]}, "return_inverse"),
        ({"task": TASK[1:]}, "an index for each row"),
        ({"n_tasks": 3}, "holds 5, but the tasks are 0 to 2"),
        ({"n_tasks": 6.5}, "n_tasks must be a positive integer"),
        ({"y": np.c_[Y, Y]}, "from_outputs"),
        ({"X": X[:, 0]}, r"X\[:, None\]"),
        ({"X": X[:0], "y": Y[:0], "task": TASK[:0]}, "at least one entry"),
        ({"X": first(X, np.nan)}, "X contains NaN"),
        ({"y": first(Y, np.inf)}, "y contains NaN or infinity"),
        ({"gamma": 0}, "gamma must be positive"),
        ({"sample_weight": -np.ones(M)}, "negative entries"),
        ({"loss": ltk.losses.Hinge()}, "only -1 and"),
        ({"init": "warm"}, "init must be the result"),
        ({"structure": "diag"}, 'structure must be "full", "diagonal"'),
        ({"structure": tasks.Schatten(0.5)}, "not convex"),
        ({"structure": tasks.EigenvalueBounds(0.2, 0.1)}, "No D meets.*lower is above upper"),
        ({"structure": tasks.EigenvalueBounds(0.3)}, "No D meets.*lower <= 1 / 4"),
        ({"structure": tasks.EigenvalueBounds(-0.1)}, "lower must be zero or more"),
        ({"structure": tasks.EigenvalueBounds(0, 0)}, "upper must be positive"),
    ],
)
def test_bad_input_is_refused_with_its_cause(change, message):
    with pytest.raises(ValueError, match=message):
        ltk.fit_task_features(**(GOOD | change))


@pytest.mark.parametrize(
    ("kernels", "message"),
    [
        ([1 - np.eye(T)], "not symmetric and positive semidefinite"),
        ([np.tri(T)], "not symmetric and positive semidefinite"),
        ([np.full((T, T), np.nan)], "task_kernels contains NaN"),
        ([np.eye(T - 1)], "task_kernels covers 5 tasks"),
        ([np.eye(T + 1)], "task names 6 tasks, but task_kernels covers 7"),
        (np.eye(T), r"pass \[kernel\]"),
        (tasks.CommonAndIndependent(0), "scale must be positive"),
    ],
)
def test_bad_task_kernels_are_refused(kernels, message):
    with pytest.raises(ValueError, match=message):
        ltk.fit_task_mixture(**GOOD, task_kernels=kernels)
    with pytest.raises(ValueError, match=message):
        tasks.product_kernels([X @ X.T], TASK, kernels)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_clusters": 7}, "only 6 tasks"),
        ({"n_clusters": 0}, "positive integer"),
        ({"n_clusters": 2, "within": 2}, "No task kernel meets"),
        ({"n_clusters": 2, "mean": 0.5}, "No task kernel meets"),
    ],
)
def test_bad_clusters_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        ltk.fit_task_clusters(**GOOD, **options)


def test_prediction_refuses_what_the_fit_has_not_seen():
    blank = dict.fromkeys(ltk.Result.__dataclass_fields__, np.zeros(()))
    result = ltk.TaskResult(**blank | {"coef": np.ones((T, D)), "intercept": np.zeros(T)})
    for rows, task, message in [
        (X, T, "holds 6, but the tasks are 0 to 5.*fit_new_tasks"),
        (X, -1, "negative"),
        (X, 0.5, "not a whole number"),
        (X[:, 1:], 0, "must have 4 columns"),
        (first(X, np.nan), 0, "X contains NaN"),
    ]:
        with pytest.raises(ValueError, match=message):
            result.predict(rows, task)
    traced = jax.jit(result.predict)(np.ones((4, D)), np.array([0, -1, T, 0.5]))
    np.testing.assert_array_equal(traced, [D, np.nan, np.nan, np.nan])


@pytest.mark.parametrize(
    "outputs",
    [
        [[1, None], [np.nan, 2], [3, 4]],
        np.ma.masked_equal([[1, 0], [0, 2], [3, 4]], 0),
        pd.DataFrame({"a": [1, pd.NA, 3], "b": [None, 2, 4]}, dtype="Int64"),
        pd.DataFrame({"a": [1, pd.NA, 3], "b": [None, 2, 4]}, dtype="Int64").to_numpy(),
    ],
)
def test_outputs_with_missing_entries_become_rows_and_tasks(outputs):
    rows, y, task = tasks.from_outputs([[10], [20], [30]], outputs)
    assert rows[:, 0].tolist() == [10, 30, 20, 30]
    assert (y.tolist(), task.tolist()) == ([1, 3, 2, 4], [0, 0, 1, 1])


def test_the_graph_kernel_charges_for_differences_along_edges():
    rng = np.random.default_rng(0)
    edges, w = np.triu(rng.uniform(size=(T, T)), 1), rng.normal(size=(T, 5))
    kernel = tasks.graph_kernel(edges + edges.T, strength=3)
    expected = np.sum(w**2, 0) + 3 * np.einsum("st,stk->k", edges, (w[:, None] - w) ** 2)
    ratios = np.sum(w * np.linalg.solve(kernel, w), axis=0) / expected
    np.testing.assert_allclose(ratios, ratios[0])
    np.testing.assert_allclose(np.trace(kernel), T)


def test_the_descriptor_kernel_scales_by_the_mean_squared_distance():
    distances = np.sum((X[:T, None] - X[:T]) ** 2, axis=2)
    kernel = tasks.descriptor_kernel(1e6 * X[:T])
    np.testing.assert_allclose(kernel, np.exp(-distances / distances.mean()))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tasks.cluster_kernel(["a", None]), "missing entries"),
        (lambda: tasks.cluster_kernel(["a", np.nan]), "missing entries"),
        (lambda: tasks.graph_kernel([[0, 1], [0, 0]]), "not symmetric"),
        (lambda: tasks.graph_kernel([[1, -1], [-1, 1]]), "Laplacian"),
        (lambda: tasks.graph_kernel([[0, 1], [1, 2], [0, 2]]), "list of edges"),
        (lambda: tasks.descriptor_kernel([1, np.nan]), "descriptors contains NaN"),
        (lambda: tasks.from_outputs([[1]], [[np.nan]]), "nothing to fit"),
        (lambda: tasks.from_outputs([[1]], [[1], [2]]), "X must have shape"),
    ],
)
def test_the_builders_name_what_is_wrong(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@jax.jit
def products(layout, coef):
    weight = layout.source < M
    rows = TaskRows(layout.tile(X) * weight[..., None], layout)
    return (
        layout.untile(rows.predict(coef)),
        rows.collect(layout.tile(Y)),
        rows.grams(),
        rows.grams(jnp.array([4, 0])),
    )


traced_layout = jax.jit(lambda task: TaskLayout.of(task, T, D))


@given(st.lists(st.integers(0, T - 1), min_size=M, max_size=M))
def test_tiles_hold_any_assignment_of_rows(task):
    task, coef = np.array(task), X[:T]
    member = np.eye(T)[task].T
    grams = np.einsum("tm,mi,mj->tij", member, X, X)
    expected = np.sum(X * coef[task], axis=1), member * Y @ X, grams, grams[[4, 0]]
    for layout in (TaskLayout.of(task, T, D), traced_layout(task)):
        for ours, truth in zip(products(layout, coef), expected, strict=True):
            np.testing.assert_allclose(ours, truth, atol=1e-12)


best_eigenvalues = jax.jit(lambda spectrum, *arguments: spectrum.best(*arguments))


@given(seed=st.integers(0, 10**6), log_shift=st.floats(-6, 1), share=st.floats(0.01, 0.7))
def test_the_eigenvalue_step_fills_its_budget_from_the_top(seed, log_shift, share):
    ratios, shift = np.random.default_rng(seed).integers(1, 9, 20) / 8, 10**log_shift
    ratios /= ratios.max()
    for spectrum in (BoundedSpectrum(0.1, 0.4, 6 * share), SimplexSpectrum(0.0, 1.0, 1.0)):

        def at(level, spectrum=spectrum):
            return np.clip(ratios * level - shift, spectrum.lower, spectrum.upper)

        def excess(level, spectrum=spectrum):
            return np.sum(at(level) - spectrum.lower) - spectrum.spare * (1 - 1e-13)

        expected = at(brentq(excess, 0, 1e3, xtol=1e-14))
        np.testing.assert_allclose(best_eigenvalues(spectrum, ratios, shift), expected, atol=1e-10)
