"""Write data/version_1/, in which each file holds a model and what it predicted.

Run it with the release at commit 6a5382e on the path, since later ones write another format:

    PYTHONPATH=<that checkout> python tests/_io/version_1_files.py
"""

import dataclasses
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import scipy.sparse
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler

import ltk_jax as ltk
from ltk_jax import constraints, estimators, kernels, losses, operators, tasks

FOLDER = Path(__file__).with_name("data") / "version_1"
# Its stream, unlike a Generator's, is fixed across NumPy's versions.
rng = np.random.RandomState(0)
X, NEW = (rng.normal(size=(m, 3)) + np.array([0, 5, -20]) for m in (16, 5))
Y = np.sin(2 * X[:, 0]) + X[:, 1] / 2
LABELS = np.where(np.median(Y) < Y, "yes", "no")
THREE_LABELS = np.array(["low", "middle", "high"])[np.argsort(np.argsort(Y)) % 3]
OUTPUTS = np.c_[Y, X[:, 2], Y - X[:, 0]]
TASK, NEW_TASK = np.arange(16) % 4, np.array([3, 0, 1, 2, 3])
TABLE, NEW_TABLE = (pd.DataFrame(rows, columns=["a", "b", "c"]) for rows in (X, NEW))
TASK_TABLE, NEW_TASK_TABLE = (
    table.assign(site=np.array(["w", "x", "y", "z"])[task])
    for table, task in [(TABLE, TASK), (NEW_TABLE, NEW_TASK)]
)
GRAMS, NEW_GRAMS = (np.exp(-(((rows[:, None] - X) ** 2).transpose(2, 0, 1))) for rows in (X, NEW))
COEF = rng.normal(size=(6, 4))


def cauchy(omega, x, t):
    return 1 / (1 + omega[0] * jnp.sum((x - t) ** 2))


NEEDS = [cauchy, Pipeline, StandardScaler]


def estimator_outputs(model, rows):
    methods = ["predict", "decision_function", "predict_proba", "predict_per_view"]
    methods.append("learned_kernel")
    found = {name: getattr(model, name)(rows) for name in methods if hasattr(model, name)}
    fitted = [name for name in vars(model) if name.endswith("_") and not name.startswith("_")]
    fitted += ["feature_kernel_"] * hasattr(model, "feature_kernel_")
    data = {name: getattr(model, name) for name in fitted if name not in ("result_", "family_")}
    return found | data | {"named_weights_": model.named_weights_}


def result_outputs(result, *rows):
    names = [field.name for field in dataclasses.fields(result)]
    names += [name for name in ("feature_kernel", "features") if hasattr(result, name)]
    found = {name: getattr(result, name) for name in names if name[0] != "_" and name != "family"}
    found |= {"predict": result.predict(*rows)} if rows else {}
    methods = [name for name in ("task_kernel", "clusters") if hasattr(result, name)]
    return found | {name: getattr(result, name)() for name in methods}


def estimator(name, rows=TABLE, y=Y, new=NEW_TABLE, **options):
    return (
        lambda: getattr(estimators, name)(**options).fit(rows, y),
        lambda model: estimator_outputs(model, new),
    )


def task_estimator(name, structure, y=Y):
    return estimator(name, TASK_TABLE, y, NEW_TASK_TABLE, task_column="site", structure=structure)


def result(fit, *rows):
    return fit, lambda result: result_outputs(result, *rows)


def bank(kinds, **options):
    return (
        lambda: kernels.make_bank(TABLE, kinds, views="columns", **options),
        lambda bank: {
            "names": bank.names,
            "X": bank.X,
            "old": bank.grams(),
            "new": bank.grams(NEW),
        },
    )


def feature_map(kinds, **options):
    return (
        lambda: operators.make_feature_map(TABLE, kinds, 4, views="columns", **options),
        lambda found: {
            "names": found.names,
            "features": found.kernels(NEW).features,
            "parts": found.predict_per_kernel(COEF, NEW),
        },
    )


def sets():
    return [
        constraints.Orthant(),
        constraints.Box(0.1, [1, 2, 3]),
        constraints.Wedge(),
        constraints.KWedge(2, -1),
        constraints.Tree([-1, 0, 0]),
        constraints.DAG([[0, 2], [1, 2]]),
        constraints.Groups(["b", "a", "b"], constraints.Wedge(), 1),
        constraints.Contiguous(constraints.chain_edges(3), 0.5),
        constraints.Polyhedron([[1, -1, 0]], 0.1),
        constraints.Polyhedron(scipy.sparse.eye(3) * 2.0, 1.0),
    ]


def options():
    return [
        *(losses.Square(), losses.Huber(2.0), losses.EpsilonInsensitive(0.2)),
        *(losses.Logistic(), losses.Hinge(), losses.SquaredHinge()),
        *(tasks.Schatten(2), tasks.EigenvalueBounds(0.1, 0.9), tasks.CommonAndIndependent(2.0)),
        kernels.FiniteFamily(cauchy, [1, 2]),
        kernels.LaplacianFamily(0.1, 1, ["p", "q", "p"]),
    ]


def attributes(items):
    """The public fields of each, as plain data."""
    if isinstance(items, list):
        return [attributes(item) for item in items]
    if not dataclasses.is_dataclass(items):
        return getattr(items, "__name__", items)
    names = [field.name for field in dataclasses.fields(items) if field.name[0] != "_"]
    return {"class": type(items).__name__} | {x: attributes(getattr(items, x)) for x in names}


GAUSSIAN, VIEWS = kernels.Gaussian([0.5, 2]), {"first": ["a"], "others": ["b", "c"]}
HALVES = [(range(8), range(8, 16)), (range(8, 16), range(8))]
TASK_FIT, TASK_ROWS = (X, Y, TASK, 0.5), (NEW, NEW_TASK)

# By file name: how to make the model, and how to get its outputs.
CASES = {
    "mkl_regressor": estimator("MKLRegressor"),
    "mkl_regressor_outputs": estimator("MKLRegressor", X, OUTPUTS, NEW, scale=False),
    "mkl_classifier_views": estimator("MKLClassifier", y=LABELS, views=VIEWS, loss="logistic"),
    "mkl_classifier_classes": estimator("MKLClassifier", y=THREE_LABELS, class_weight="balanced"),
    "mkl_precomputed": estimator(
        "MKLRegressor",
        np.moveaxis(GRAMS, 0, -1),
        new=np.moveaxis(NEW_GRAMS, 0, -1),
        kernels="precomputed",
    ),
    "mkl_nystroem": estimator("MKLRegressor", views=VIEWS, n_components=4, random_state=1),
    "mkl_fourier": estimator(
        "MKLRegressor", kernels=[GAUSSIAN], n_components=4, approximation="fourier"
    ),
    "continuous_regressor": estimator("ContinuousKernelRegressor"),
    "continuous_classifier": estimator("ContinuousKernelClassifier", y=LABELS, family="laplacian"),
    "sparse_regressor": estimator("StructuredSparseRegressor", constraint=constraints.Wedge()),
    "sparse_classifier": estimator("StructuredSparseClassifier", y=THREE_LABELS),
    **{
        f"tasks_{structure}": task_estimator("MultiTaskRegressor", structure)
        for structure in ("full", "diagonal", "common", "clusters")
    },
    "tasks_stack": task_estimator("MultiTaskRegressor", np.array([np.ones((4, 4)), np.eye(4)])),
    "tasks_outputs": estimator("MultiTaskRegressor", y=OUTPUTS),
    "tasks_classifier": task_estimator("MultiTaskClassifier", "full", THREE_LABELS),
    "unfitted": (
        lambda: estimators.MKLRegressor(0.3, views=VIEWS),
        lambda model: {"alpha": model.alpha, "views": model.get_params()["views"]},
    ),
    "pipeline": (
        lambda: make_pipeline(StandardScaler(), estimators.MKLRegressor()).fit(TABLE, Y),
        lambda model: model.predict(NEW_TABLE),
    ),
    "fit_kernel": result(lambda: ltk.fit_kernel(GRAMS[0], Y, 0.5), NEW_GRAMS[0]),
    "fit_mkl": result(lambda: ltk.fit_mkl(GRAMS, Y, 0.5, fit_intercept=True), NEW_GRAMS),
    "fit_structured_mkl": result(
        lambda: ltk.fit_structured_mkl(GRAMS, Y, 0.5, constraints.Groups([1, 0, 1])), NEW_GRAMS
    ),
    "fit_sparse": result(lambda: ltk.fit_sparse(X, Y, 0.5), NEW),
    "fit_continuous": result(
        lambda: ltk.fit_continuous(kernels.GaussianFamily(0.1, 3), TABLE, Y, 0.5), NEW_TABLE
    ),
    "fit_continuous_own": result(
        lambda: ltk.fit_continuous(kernels.Family(cauchy, 0.1, 3), X, Y, 0.5), NEW
    ),
    "search_kernel": result(lambda: ltk.search_kernel(kernels.GaussianFamily(0.1, 3), X, Y)),
    "fit_task_mixture": result(lambda: ltk.fit_task_mixture(*TASK_FIT), *TASK_ROWS),
    "fit_task_features": result(lambda: ltk.fit_task_features(*TASK_FIT), *TASK_ROWS),
    "fit_task_clusters": result(lambda: ltk.fit_task_clusters(*TASK_FIT, 2), *TASK_ROWS),
    "fit_kernel_task_features": result(
        lambda: ltk.fit_kernel_task_features(GRAMS[0], *TASK_FIT[1:]), NEW_GRAMS[0], NEW_TASK
    ),
    "fit_new_tasks": result(
        lambda: ltk.fit_new_tasks(ltk.fit_task_features(*TASK_FIT), *TASK_FIT), *TASK_ROWS
    ),
    "bank": bank([kernels.Linear(), kernels.Polynomial([2, 3]), kernels.Laplacian(1)]),
    "bank_centred": bank(
        [kernels.Linear(), kernels.Matern(1, 2.5)], relative=True, center=True, normalize="cosine"
    ),
    "nystroem": feature_map(
        [kernels.Linear(), kernels.Gaussian(1)], center=True, normalize="trace"
    ),
    "fourier": feature_map(GAUSSIAN, method="fourier", relative=True),
    "low_rank_kernels": (lambda: operators.LowRankKernels(jnp.asarray(COEF[None])), attributes),
    "sets": (sets, attributes),
    "options": (options, attributes),
    "path": (
        lambda: ltk.tuning.path(ltk.fit_sparse, [2, 0.5], X, Y),
        lambda found: [found.gammas, [fit.predict(NEW) for fit in found.fits]],
    ),
    "cross_validation": (
        lambda: ltk.tuning.cross_validate(estimators.MKLRegressor(), [2, 0.5], TABLE, Y, cv=HALVES),
        lambda found: [found.gammas, found.errors, found.best_gamma, found.best.predict(NEW_TABLE)],
    ),
    "tuned": (
        lambda: ltk.tuning.tune(lambda x: (x["rate"] - 2) ** 2, {"rate": 1.0}, max_evaluations=3),
        attributes,
    ),
}

if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    for name, (make, outputs) in CASES.items():
        if not (path := FOLDER / f"{name}.ltk").exists():
            model = make()
            ltk.save({"model": model, "outputs": outputs(model)}, path)
