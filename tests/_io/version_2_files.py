"""Write data/version_2/, in which each file holds a model and what its public methods gave.

Run it with the release at commit fb71cfb on the path, since later ones hold other fields:

    PYTHONPATH=<that checkout> python tests/_io/version_2_files.py
"""

import warnings
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import scipy.sparse

import ltk_jax as ltk
from ltk_jax import constraints, estimators, kernels, losses, operators

FOLDER = Path(__file__).with_name("data") / "version_2"
# Its stream, unlike a Generator's, is fixed across NumPy's versions.
rng = np.random.RandomState(0)
M = 24
X, NEW = (rng.normal(size=(m, 3)) + np.array([0, 5, -20]) for m in (M, 5))
Y = np.sin(2 * X[:, 0]) + X[:, 1] + X[:, 2] / 2 + rng.normal(size=M) / 10
LABELS = np.where(np.median(Y) < Y, "yes", "no")
THREE_LABELS = np.array(["low", "middle", "high"])[np.argsort(np.argsort(Y)) * 3 // M]
OUTPUTS = np.c_[Y, 100 * X[:, 2], Y - X[:, 0]]
COUNTS = rng.poisson(np.exp(1 + X[:, 0] / 2))
WEIGHT = rng.randint(0, 4, M).astype(float)
COEF = rng.normal(size=(6, 4))

TABLE, NEW_TABLE = (pd.DataFrame(rows, columns=["a", "b", "c"]) for rows in (X, NEW))
SPARSE, NEW_SPARSE = (scipy.sparse.csr_array(np.maximum(x - X.mean(0), 0)) for x in (X, NEW))
GRAMS, NEW_GRAMS = (np.exp(-((rows[:, None] - X) ** 2)) for rows in (X, NEW))
SITES = np.array(["w", "x", "y", "z"])[np.arange(M) % 4]
TASKS, NEW_TASKS = TABLE.assign(site=SITES), NEW_TABLE.assign(site=["z", "w", "x", "y", "new"])
DAY = pd.Timestamp("2024-01-01")
MIXED = pd.DataFrame(
    {
        "a": np.where(np.arange(M) % 7 == 0, np.nan, X[:, 0]),
        "colour": np.where(np.arange(M) % 9 == 0, None, np.where(X[:, 1] > 5, "red", "blue")),
        "grade": pd.Categorical(np.arange(M) % 3 + 1),
        "size": pd.Categorical(THREE_LABELS, ["low", "middle", "high"], ordered=True),
        "flag": X[:, 2] > -20,
        "when": DAY + pd.to_timedelta(np.round(30 * X[:, 1]), "D"),
        "day": [f"2024-03-{day:02}" for day in np.argsort(X[:, 2]) + 1],
        "wait": pd.to_timedelta(np.round(X[:, 2] + 30), "h"),
        "month": [f"2024-0{month}" for month in np.arange(M) % 2 + 1],
    }
)
NEW_MIXED = MIXED[:5].assign(
    a=[0.3, np.nan, -1, 2, 0],
    colour=["red", "green", None, "blue", "red"],
    grade=pd.Categorical([1, 2, 3, 4, 1]),
    when=DAY + pd.to_timedelta([140, 150, 160, 170, 200], "D"),
)
ROWS = {
    "table": (TABLE, NEW_TABLE),
    "array": (X, NEW),
    "sparse": (SPARSE, NEW_SPARSE),
    "grams": (GRAMS, NEW_GRAMS),
    "tasks": (TASKS, NEW_TASKS),
    "mixed": (MIXED, NEW_MIXED),
    "mixed_tasks": (MIXED.assign(site=SITES), NEW_MIXED.assign(site=NEW_TASKS["site"])),
}

METHODS = ["predict", "decision_function", "predict_proba", "predict_interval", "predict_per_view"]
ATTRIBUTES = ["feature_importances_", "named_weights_", "alpha_", "intercept_", "coef_", "classes_"]
ATTRIBUTES += ["covariate_coef_", "view_weights_", "view_shares_"]


def estimator_outputs(model, rows):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # of new tasks and categories
        found = {name: getattr(model, name)(rows) for name in METHODS if hasattr(model, name)}
        if hasattr(model, "predict_interval"):
            found["return_std"] = model.predict(rows, return_std=True)
        if hasattr(model, "learned_kernel") and not getattr(model, "per_target", False):
            found["learned_kernel"] = model.learned_kernel(rows)
    return found | {name: getattr(model, name) for name in ATTRIBUTES if hasattr(model, name)}


def cases_of(name, default_y, **modes):
    """Each mode is the estimator's options, and may also name `rows`, `y` and `sample_weight`."""

    def case(rows="table", y=default_y, sample_weight=None, **options):
        options |= {"task_column": "site"} if rows.endswith("tasks") else {}
        old, new = ROWS[rows]
        return (
            lambda: getattr(estimators, name)(**options).fit(old, y, sample_weight=sample_weight),
            lambda model: estimator_outputs(model, new),
        )

    return {f"{name}-{mode}": case(**options) for mode, options in modes.items()}


def chosen_kernel(**options):
    return (
        lambda: ltk.tuning.choose_kernel(TABLE, Y, **options),
        lambda found: {
            "gram": found.gram(NEW, X),
            **{name: getattr(found, name) for name in ("gamma", "weights", "rates")},
        },
    )


def bank(kinds, **options):
    return (
        lambda: kernels.make_bank(TABLE, kinds, views="columns", **options),
        lambda bank: {"names": bank.names, "old": bank.grams(), "new": bank.grams(NEW)},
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


VIEWS = {"first": ["a"], "others": ["b", "c"]}
GAUSSIAN = kernels.Gaussian([0.5, 2])
GIVEN = {"kernels": [kernels.Linear(), GAUSSIAN]}
LOW_RANK = {"n_components": 4, "random_state": 1}
PRECOMPUTED = {"rows": "grams", "kernels": "precomputed"}
QUANTILE, POISSON = {"loss": losses.Quantile(0.9)}, {"loss": "poisson", "y": COUNTS}
MIXED_ROWS, UNPENALIZED = {"rows": "mixed"}, {"unpenalized": ["c"]}
MKL_MODES = {
    "chosen": {},
    "chosen_views": {"views": VIEWS},
    "chosen_nystroem": LOW_RANK,
    "chosen_unpenalized": UNPENALIZED,
    "chosen_mixed": MIXED_ROWS,
    "given": GIVEN,
    "given_views": GIVEN | {"views": VIEWS},
    "nystroem": GIVEN | LOW_RANK,
    "fourier": LOW_RANK | {"kernels": [GAUSSIAN], "approximation": "fourier"},
    "precomputed": PRECOMPUTED,
}
CONTINUOUS_MODES = {"default": {}, "unpenalized": UNPENALIZED, "mixed": MIXED_ROWS}
SPARSE_MODES = CONTINUOUS_MODES | {
    "groups": {"groups": {"ab": ["a", "b"], "bc": ["b", "c"]}},
    "sparse": {"rows": "sparse"},
}
TASK_MODES = {
    **{x: {"rows": "tasks", "structure": x} for x in ("full", "diagonal", "common", "clusters")},
    "mixed": {"rows": "mixed_tasks"},
}

# By file name: how to make the model, and how to get its outputs.
CASES = {
    **cases_of(
        "MKLRegressor",
        Y,
        **MKL_MODES,
        chosen_outputs={"rows": "array", "y": OUTPUTS},
        chosen_weighted={"sample_weight": WEIGHT, "fit_intercept": False},
        chosen_sparse={"rows": "sparse"},
        chosen_fourier=LOW_RANK | {"approximation": "fourier"},
        chosen_nystroem_views=LOW_RANK | {"views": VIEWS},
        chosen_poisson=POISSON,
        chosen_quantile=QUANTILE,
        given_unpenalized=GIVEN | UNPENALIZED,
        given_mixed=GIVEN | MIXED_ROWS,
        given_unscaled=GIVEN | {"scale": False, "alpha": 0.1},
        p_norm={"p": 2.0},
        per_target={"y": OUTPUTS, "per_target": True, "views": VIEWS},
        per_target_given=GIVEN | UNPENALIZED | {"y": OUTPUTS, "per_target": True},
        per_target_precomputed=PRECOMPUTED | {"y": OUTPUTS, "per_target": True},
    ),
    **cases_of(
        "MKLClassifier",
        LABELS,
        **MKL_MODES,
        chosen_classes={"y": THREE_LABELS, "class_weight": "balanced"},
        chosen_hinge={"loss": "hinge"},
        chosen_logistic={"loss": "logistic"},
        given_logistic=GIVEN | {"loss": "logistic", "alpha": 0.1, "y": THREE_LABELS},
    ),
    **cases_of(
        "ContinuousKernelRegressor",
        Y,
        **CONTINUOUS_MODES,
        outputs={"y": OUTPUTS},
        blocks={"blocks": [0, 1, 1], "alpha": 0.1},
        poisson=POISSON,
        quantile=QUANTILE,
    ),
    **cases_of(
        "ContinuousKernelClassifier",
        LABELS,
        **CONTINUOUS_MODES,
        classes={"y": THREE_LABELS, "family": "laplacian"},
        hinge={"loss": "hinge", "alpha": 0.1},
        logistic={"loss": "logistic"},
    ),
    **cases_of(
        "StructuredSparseRegressor",
        Y,
        **SPARSE_MODES,
        outputs={"y": OUTPUTS},
        wedge={"constraint": constraints.Wedge(), "ridge": 0.1},
        poisson=POISSON,
        quantile=QUANTILE,
    ),
    **cases_of(
        "StructuredSparseClassifier",
        LABELS,
        **SPARSE_MODES,
        classes={"y": THREE_LABELS},
        hinge={"loss": "hinge", "alpha": 0.1},
        square={"loss": "square"},
    ),
    **cases_of(
        "MultiTaskRegressor",
        Y,
        **TASK_MODES,
        stack={"rows": "tasks", "structure": np.array([np.ones((4, 4)), np.eye(4)])},
        outputs={"y": OUTPUTS},
        poisson=POISSON | {"rows": "tasks"},
        quantile=QUANTILE | {"rows": "tasks"},
    ),
    **cases_of(
        "MultiTaskClassifier",
        LABELS,
        **TASK_MODES,
        one_task={},
        classes={"rows": "tasks", "y": THREE_LABELS},
        hinge={"rows": "tasks", "loss": "hinge", "alpha": 0.1},
    ),
    "chosen_kernel": chosen_kernel(),
    "chosen_kernel_views": chosen_kernel(views=VIEWS),
    "bank": bank([kernels.Linear(), kernels.Polynomial([2, 3]), kernels.Laplacian(1)]),
    "bank_centred": bank(
        [kernels.Linear(), kernels.Matern(1, 2.5)], relative=True, center=True, normalize="cosine"
    ),
    "nystroem": feature_map(
        [kernels.Linear(), kernels.Gaussian(1)], center=True, normalize="trace"
    ),
    "fourier": feature_map(GAUSSIAN, method="fourier", relative=True),
}

if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    FOLDER.mkdir(exist_ok=True)
    for name, (make, outputs) in CASES.items():
        if not (path := FOLDER / f"{name}.ltk").exists():
            # Saved before it is asked anything, so that the file holds no answer worked out lazily.
            ltk.save(make(), path)
            ltk.save({"model": ltk.load(path), "outputs": outputs(ltk.load(path))}, path)
