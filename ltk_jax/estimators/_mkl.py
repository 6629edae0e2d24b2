"""The estimators that choose among kernels on the views of a table."""

import dataclasses

from ltk_jax.estimators._mkl_model import MKLModel
from ltk_jax.estimators._per_target import PerTargetModel
from ltk_jax.estimators._roles import Classifier


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class MKLClassifier(MKLModel, Classifier):
    """A classifier that learns which kernels, on which views of a table, to combine.

    It minimises the summed loss plus alpha ||f||^2 over the model f and over the weights of the
    kernels, by `fit_mkl`. All classes share the weights. With no `kernels`, the marginal
    likelihood chooses the kernel, weights and all, and the certified fit is that of f.

    Args:
        loss: "square", "squared_hinge", "hinge", "logistic", or one of `ltk_jax.losses`.
        class_weight: None, "balanced", or a dict from labels to factors on their rows' weights.
        alpha, kernels, views, scale, p, constraint, squared, fit_intercept, tol, max_iter: As in
            `MKLRegressor`, which also lists the fitted attributes.
        tune_kernels, unpenalized, n_components, approximation, random_state: Likewise.
        cv, memory_budget, progress: Likewise.

    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True, as_frame=True)
    >>> model = MKLClassifier(views="columns").fit(X, y.map({0: "setosa", 1: "other", 2: "other"}))
    >>> model.predict(X[:1]).tolist(), max(model.view_weights_, key=model.view_weights_.get)
    (['setosa'], 'petal length (cm)')
    """


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class MKLRegressor(PerTargetModel):
    """A regressor that learns which kernels, on which views of a table, to combine.

    It minimises the summed loss plus alpha ||f||^2 over the model f and over the weights of the
    kernels, by `fit_mkl`. Several outputs share the weights. With no `kernels`, the marginal
    likelihood chooses the kernel, weights and all, and the certified fit is that of f.

    Args:
        alpha: The penalty's strength, which the functions call gamma. None chooses it.
        kernels: A kernel or a list of them for each view, or a dict of those by view, as in
            `make_bank`. In `.on`, a column's name stands for its coded columns. None chooses the
            kernels, their weights and each column's length scale by the marginal likelihood. With
            "precomputed", X is a stack (m, m, n) to fit and (m_test, m, n) to predict.
        tune_kernels: Whether to first learn the numbers in `kernels`, as `choose_kernel` does.
        views: "all", "columns", "all+columns", a list of views, or a dict of them by name. A view
            is a list of column names or positions.
        unpenalized: Columns, by name or position, that enter linearly and with no penalty. No
            kernel reads them. Their coefficients are `covariate_coef_`, named in
            `covariate_names_`.
        per_target: Whether each of k targets has its own weights and alpha, by
            `fit_mkl_per_target`. `weights_` is then (k, n), and `alpha_` and each of
            `view_weights_` are (k,). With several views and no `kernels`, each view gets a linear
            or a Gaussian one; a single view gets a linear one and five Gaussians.
        scale: Whether to centre each view and give it a total variance of 1, and then give each
            kernel a variance of 1 in feature space. A view's columns keep their proportions, and
            a period its units. A kernel that holds `.on` or a transform reads the columns as they
            are. The default kernel learns each column's scale either way.
        p: The norm that bounds the weights. At 1 few kernels are kept; at `inf`, all.
        constraint: A set from `ltk_jax.constraints`, with a coordinate for each kernel.
        squared: False gives the penalty of `fit_structured_mkl`, which can drop every kernel.
            With no `kernels`, these three weigh the four chosen terms of each view anew.
        loss: "square", "poisson", or one of `ltk_jax.losses` such as `Quantile(0.9)`.
        fit_intercept: Whether to fit an intercept, which is not penalised.
        cv: A number of folds or a splitter, which decides the rows that are held out.
        tol, max_iter: As in `fit_mkl`; None takes its default.
        n_components: The rank at which to approximate each kernel, in time and memory that are
            linear in the rows. The gap then refers to the approximate kernels. None is exact.
        approximation: "nystroem" or "fourier", as in `make_feature_map`.
        random_state: The seed of the approximation. None is a fixed seed.
        memory_budget: Bytes, or a size such as "4GB"; by default 80% of what the process may use.
            Exact kernels are stored if they fit in it, and otherwise recomputed in tiles. A fit
            that still needs more raises `MemoryError` before it starts.
        progress: Whether a step that has taken ten seconds shows a progress bar.

    Attributes:
        kernel_: The fitted expression, on the coded columns by name. At a low rank, it is the
            kernel that was approximated. There is none with `per_target` or precomputed kernels.
        weights_: The weight of each kernel, (n,), named by `weight_names_`.
        alpha_: The alpha that was used.
        view_weights_: The total weight of each view, by name.
        view_shares_: With `per_target`, each view's share of each target's prediction, (k,).
        norms_: The norm of each kernel's part of f, (n,).
        support_: The training rows that the model uses; `dual_coef_` holds their coefficients.
        storage_: How the kernels were held: "stored", "tiled", "low-rank" or "blocked". The last
            is the default model on more than 2,048 rows. Its `result_` is that of the one blocked
            form of `kernel_`, so the default kernel's terms have no `norms_`.
        gap_: The relative duality gap; `status_` and `certified_` go with it.
        result_: The `MKLResult`, in NumPy arrays.

    >>> import numpy as np
    >>> X = np.random.default_rng(0).normal(size=(60, 3))
    >>> model = MKLRegressor(views={"signal": [0], "noise": [1, 2]}).fit(X, np.sin(2 * X[:, 0]))
    >>> model.view_weights_["noise"], model.status_.name
    (0.0, 'CONVERGED')
    """
