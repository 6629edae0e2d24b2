"""The names in a saved file, and the classes and attributes that they stand for today.

A name in a file never changes its meaning, so each change to the code is one line here:

    a new class                      "Name": Schema("its.path", "field another")
    a class is moved or renamed      change its path
    a new attribute                  add its name, if a dataclass's default suits older files
      with a value for older files   Field("origin", "_origin", 0.0)
      that follows from others       Field("rate_", "_rate_", _old("estimators:rate"))
    an attribute is renamed          Field("name_in_file", "new_name")
    an attribute is removed          Field("width_", None); defaults can still read it
    its meaning changes              remove it, and add one that follows from it

A default for an attribute that ends in an underscore applies only to fitted estimators. An
attribute may hold the objects of scikit-learn that scikit_learn.py lists. None of this raises the
format's version. `pytest tests/_io -m ""` fails if an attribute has no name.
"""

import dataclasses
import pkgutil
from collections.abc import Mapping
from typing import Any, NamedTuple


class Field(NamedTuple):
    """An attribute whose name in a file is not its own, or which older files lack.

    Attributes:
        name: Its name in a file.
        attribute: Its name today; None if only older files hold it.
        default: Its value where a file lacks it, or a function from the file's fields to that.
    """

    name: str
    attribute: str | None
    default: Any = dataclasses.MISSING


class Schema:
    """A class, by its public path if it has one, and its fields.

    A string lists attributes that are saved under their own names.
    """

    def __init__(self, path: str, *fields: str | Field) -> None:
        self.path = f"ltk_jax.{path}"
        plain = [Field(x, x) for names in fields if isinstance(names, str) for x in names.split()]
        listed = plain + [field for field in fields if isinstance(field, Field)]
        self.fields = {field.name: field for field in listed}

    @property
    def cls(self) -> type:
        return pkgutil.resolve_name(self.path)

    def split(self, state: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """An object's attributes as fields of a file; and those that have no name here."""
        names = {field.attribute: name for name, field in self.fields.items()}
        fields = {names[x]: value for x, value in state.items() if x in names}
        return fields, {x: value for x, value in state.items() if x not in names}

    def attributes(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        """Today's attributes, from the fields of a file of any age."""
        is_fitted, state = any(name.endswith("_") for name in saved), {}
        for name, attribute, default in self.fields.values():
            if attribute is None:
                continue
            if name in saved:
                state[attribute] = saved[name]
            elif default is not dataclasses.MISSING and (is_fitted or not attribute.endswith("_")):
                state[attribute] = default(saved) if callable(default) else default
        return state


def _old(path: str) -> Any:
    """The default "module:function" in old_*.py, imported only for a file that needs it."""
    return lambda saved: pkgutil.resolve_name(f"ltk_jax._io.old_{path}")(saved)


def _retired(names: str) -> list[Field]:
    return [Field(name, None) for name in names.split()]


_RESULT = (
    "coef intercept objective dual_coef lower_bound gap certified converged status n_iter",
    Field("covariate_coef", "covariate_coef", None),
    Field("covariate_centre", "_covariate_centre", None),
)
_TASK_RESULT = (
    *_RESULT,
    Field("typical_task", "_typical", None),
    Field("column_factors", "_column_factors", None),
)
_FEATURE_KERNEL = Field("factored_kernel", "_kernel", _old("results:feature_kernel"))

_ESTIMATOR: tuple[Any, ...] = (
    "alpha loss fit_intercept tol max_iter",
    "n_features_in_ feature_names_in_ alpha_ weights_ weight_names_ intercept_",
    "gap_ status_ certified_ n_iter_ result_",
    Field("memory_budget", "memory_budget", None),
    Field("progress", "progress", True),
    "covariate_coef_ covariate_names_",
    Field("cv", "cv", None),
    Field("coding_", "_coding_", _old("codings:of_numbers")),
    Field("own_names_", "_own_names_", _old("estimators:own_names")),
    Field("unpenalized_", "_covariates_", _old("estimators:covariates")),
    Field("predictor_", "_predictor_", _old("estimators:predictor")),
    Field("uncertainty_", "_uncertainty_", _old("estimators:uncertainty")),
    *_retired("covariates_ importances_ residuals_ residual_weights_"),
)
_RESPONSE = Field("response_", "_response_", _old("estimators:response"))
_CLASSIFIER = (
    "class_weight classes_",
    Field("link_", None),
    Field("class_factors_", "_class_factors_", _old("estimators:class_factors")),
)
_KERNEL_ESTIMATOR: tuple[Any, ...] = (
    *_ESTIMATOR,
    "random_state unpenalized support_ support_vectors_ dual_coef_",
    *_retired("typical_rows_ residual_rows_"),
)
_SCALE = (Field("scale", "scale", None), Field("column_factors_", "_column_factors_", 1.0))
_MKL: tuple[Any, ...] = (
    *_KERNEL_ESTIMATOR,
    "kernels views scale p constraint squared n_components approximation",
    "view_names_ view_weights_ norms_ storage_ kernel_",
    Field("tune_kernels", "tune_kernels", False),
    *_retired("view_scaling_ kernels_ kernel_factors_ feature_map_ chosen_kernels_ feature_coef_"),
)
_CONTINUOUS = (
    *_KERNEL_ESTIMATOR,
    "family blocks max_kernels n_starts",
    "family_ params_ param_names_",
    *_SCALE,
)
_SPARSE = (
    *_ESTIMATOR,
    "constraint squared groups unpenalized ridge coef_ coef_names_",
    Field("groups_", "_groups_"),
    Field("positive", "positive", False),
    *_SCALE,
)
_LINEAR = "coef intercept changes leverage"
_MULTI_TASK = (
    *_ESTIMATOR,
    "task_column structure n_clusters",
    "tasks_ coef_ coef_names_ clusters_",
    *_retired("feature_kernel_"),
    Field("units_", "_units_", _old("estimators:units")),
    *_SCALE,
)


def _survival(family: tuple[Any, ...]) -> tuple[Any, ...]:
    """A family's fields, less the two options that Cox's model lacks."""
    own = "alpha tol max_iter event_times_", Field("log_hazards_", "_log_hazards_")
    return *own, *family[1:]


SCHEMAS: dict[str, Schema] = {
    # Results
    "Result": Schema("Result", *_RESULT),
    "KernelResult": Schema("KernelResult", *_RESULT, "norm"),
    "MKLResult": Schema(
        "MKLResult",
        *_RESULT,
        "weights norms",
        Field("groups", "_groups"),
        Field("linear_coef", "_linear_coef", None),
    ),
    "PerTargetResult": Schema("PerTargetResult", *_RESULT, "weights gamma shares"),
    "SparseResult": Schema("SparseResult", *_RESULT, "weights", Field("centred", "_centred")),
    "GaussianPosterior": Schema("GaussianPosterior", "mean variance covariance noise"),
    "SearchResult": Schema("SearchResult", "params value upper_bound"),
    "ContinuousResult": Schema(
        "ContinuousResult",
        *_RESULT,
        "params weights objective_history gap_history family X columns",
        Field("shifted", "_shifted"),
    ),
    # Task results and structures
    "TaskResult": Schema("TaskResult", *_TASK_RESULT),
    "TaskMixtureResult": Schema(
        "TaskMixtureResult",
        *_TASK_RESULT,
        "weights",
        Field("independent_scale", "_scale"),
    ),
    "TaskFeaturesResult": Schema(
        "TaskFeaturesResult",
        *_TASK_RESULT,
        "importances",
        _FEATURE_KERNEL,
        *_retired("features feature_kernel"),
    ),
    "KernelTaskFeaturesResult": Schema(
        "KernelTaskFeaturesResult", *_TASK_RESULT, "importances features"
    ),
    "TaskClustersResult": Schema(
        "TaskClustersResult",
        *_TASK_RESULT,
        "n_clusters",
        _FEATURE_KERNEL,
        *_retired("within feature_kernel"),
        Field("mean", "_mean"),
    ),
    "FeatureKernel": Schema("_multitask.feature_kernel.FeatureKernel", "axes core floor"),
    "DiagonalKernel": Schema("_multitask.feature_kernel.DiagonalKernel", "weights scores"),
    "TypicalTask": Schema(
        "_multitask.results.TypicalTask", "mean_row coef level coef_spread level_spread unit_spread"
    ),
    "Schatten": Schema("tasks.Schatten", "p"),
    "EigenvalueBounds": Schema("tasks.EigenvalueBounds", "lower upper"),
    "CommonAndIndependent": Schema("tasks.CommonAndIndependent", "scale"),
    # Losses
    "Square": Schema("losses.Square"),
    "Huber": Schema("losses.Huber", "delta"),
    "EpsilonInsensitive": Schema("losses.EpsilonInsensitive", "epsilon"),
    "Quantile": Schema("losses.Quantile", "level"),
    "Poisson": Schema("losses.Poisson"),
    "Logistic": Schema("losses.Logistic"),
    "Cox": Schema("losses.Cox"),
    "Smooth": Schema("losses.Smooth", "f"),
    "Hinge": Schema("losses.Hinge"),
    "SquaredHinge": Schema("losses.SquaredHinge"),
    # Constraints
    "Orthant": Schema("constraints.Orthant"),
    "Box": Schema("constraints.Box", "lower upper"),
    "Wedge": Schema("constraints.Wedge"),
    "KWedge": Schema("constraints.KWedge", "k sign"),
    "Tree": Schema("constraints.Tree", "parents", Field("order", None)),
    "DAG": Schema("constraints.DAG", "edges"),
    "Groups": Schema("constraints.Groups", "labels inner norm", Field("group_index", None)),
    "OverlappingGroups": Schema("constraints.OverlappingGroups", "groups"),
    "Contiguous": Schema("constraints.Contiguous", "edges budget"),
    "Polyhedron": Schema("constraints.Polyhedron", "A b", Field("sparsity_pattern", "_pattern")),
    # Kernels
    "Linear": Schema("kernels.Linear"),
    "Polynomial": Schema("kernels.Polynomial", "degree offset"),
    "Gaussian": Schema("kernels.Gaussian", "omega"),
    "Laplacian": Schema("kernels.Laplacian", "omega"),
    "Matern": Schema("kernels.Matern", "omega nu"),
    "MaternMixture": Schema("kernels.MaternMixture", "omega smooth rough"),
    "Precomputed": Schema("kernels.Precomputed", "gram"),
    "Periodic": Schema("kernels.Periodic", "period omega", Field("is_duration", "_is_duration")),
    "White": Schema("kernels.White"),
    "Custom": Schema("kernels.Custom", "f", Field("parameters", "_parameters")),
    "Sum": Schema("kernels.Sum", "kernels"),
    "Product": Schema("kernels.Product", "kernels"),
    "Scaled": Schema("kernels.Scaled", "kernel variance"),
    "OnColumns": Schema(
        "kernels.OnColumns", "kernel columns scale", Field("positions", "_positions")
    ),
    "Standardized": Schema("kernels.Standardized", "kernel center width"),
    "ArcsinhWarp": Schema("kernels.ArcsinhWarp", "kernel center width"),
    "Ramps": Schema("kernels.Ramps", "kernel knots heights center"),
    "ModulatedRamps": Schema("kernels.ModulatedRamps", "kernel knots heights center periods"),
    "MonotoneWarp": Schema("kernels.MonotoneWarp", "kernel knots heights center partial"),
    "Projected": Schema("kernels.Projected", "kernel matrix append"),
    "ExpressionFamily": Schema("kernels.ExpressionFamily", "kernel names lower upper"),
    "GaussianFamily": Schema("kernels.GaussianFamily", "lower upper blocks"),
    "LaplacianFamily": Schema("kernels.LaplacianFamily", "lower upper blocks"),
    "Family": Schema("kernels.Family", "fn lower upper"),
    "FiniteFamily": Schema("kernels.FiniteFamily", "fn params"),
    "Bank": Schema(
        "kernels.Bank",
        "X view_names views",
        Field("column_names", "_column_names"),
        Field("center", "_center"),
        Field("normalize", "_normalize"),
        *_retired("kernels distance_factors row_statistics"),
        Field("parts", "_parts", _old("results:bank_parts")),
    ),
    "BankPart": Schema("kernels._bank._Part", "views kernels units training"),
    "RowStatistics": Schema("kernels._bank._RowStatistics", "means diagonal"),
    "FeatureMap": Schema(
        "operators.FeatureMap",
        Field("landmarks", "_exact"),
        Field("method", None),
        Field("methods", "_methods", lambda saved: (saved["method"],)),
        Field("means", "_means"),
        Field("scales", "_scales"),
        Field("cosine", "_is_cosine"),
    ),
    "NystroemFeatures": Schema("operators._feature_map._Nystroem", "inverse_roots"),
    "FourierFeatures": Schema("operators._feature_map._Fourier", "frequencies phases"),
    "LowRankKernels": Schema("operators.LowRankKernels", "features"),
    # Tuning
    "Path": Schema("tuning.Path", "gammas fits"),
    "CrossValidation": Schema("tuning.CrossValidation", "gammas errors best_gamma best"),
    "Tuned": Schema("tuning.Tuned", "params error history best"),
    "ChosenKernel": Schema(
        "tuning.ChosenKernel",
        "gamma weights rates log_evidence n_iter converged",
        Field("kernel", "kernel", _old("kernels:chosen_kernel")),
        *_retired("views origin mean factors"),
    ),
    "ViewKernels": Schema("_io.old_kernels.ViewKernels", "view columns scales materns"),
    # Estimators
    "MKLRegressor": Schema(
        "estimators.MKLRegressor",
        *_MKL,
        "per_target view_shares_",
        Field("target_kernels_", None),
        _RESPONSE,
    ),
    "MKLClassifier": Schema("estimators.MKLClassifier", *_MKL, *_CLASSIFIER),
    "ContinuousKernelRegressor": Schema(
        "estimators.ContinuousKernelRegressor", *_CONTINUOUS, _RESPONSE
    ),
    "ContinuousKernelClassifier": Schema(
        "estimators.ContinuousKernelClassifier", *_CONTINUOUS, *_CLASSIFIER
    ),
    "StructuredSparseRegressor": Schema(
        "estimators.StructuredSparseRegressor", *_SPARSE, _RESPONSE
    ),
    "StructuredSparseClassifier": Schema(
        "estimators.StructuredSparseClassifier", *_SPARSE, *_CLASSIFIER
    ),
    "StructuredSparseSurvival": Schema(
        "estimators.StructuredSparseSurvival", *_survival(_SPARSE), "ridge_"
    ),
    "MKLSurvival": Schema("estimators.MKLSurvival", *_survival(_MKL)),
    "MultiTaskRegressor": Schema("estimators.MultiTaskRegressor", *_MULTI_TASK, _RESPONSE),
    "MultiTaskClassifier": Schema("estimators.MultiTaskClassifier", *_MULTI_TASK, *_CLASSIFIER),
    "ViewScaling": Schema(
        "_io.old_kernels.ScaledViews", "names columns origin factors column_factors"
    ),
    "ChosenKernels": Schema("_io.old_kernels.ChosenKernels", "columns kernel feature_map"),
    "DerivedColumns": Schema(
        "_io.old_kernels.DerivedColumns", "centre width ramp_source ramp_ends mean factors axes"
    ),
    "CovariateColumns": Schema(
        "_tables.covariates.CovariateColumns", "positions origin factors has_intercept seasons"
    ),
    "NamedGroups": Schema("estimators._groups.NamedGroups", "names constraint factors"),
    "TargetKernels": Schema("_io.old_kernels.TargetKernels", "views kinds owners factors"),
    # Fitted models
    "OutputUnits": Schema("estimators._problem.OutputUnits", "factor shift"),
    "LinearPredictor": Schema("estimators._linear_predictors.LinearPredictor", _LINEAR),
    "TaskPredictor": Schema(
        "estimators._linear_predictors.TaskPredictor", _LINEAR, "typical novelty"
    ),
    "KernelPredictor": Schema(
        "estimators._kernel_predictor.KernelPredictor",
        "f covariates covariate_coef intercept typical_rows process stack",
    ),
    "MixtureExpansion": Schema(
        "estimators._continuous.MixtureExpansion",
        "family params weights factors columns support_vectors coef",
    ),
    "StackExpansion": Schema("estimators._precomputed.StackExpansion", "weights support coef"),
    "RowExpansion": Schema(
        "estimators._expansions.RowExpansion", "kernels views support_vectors coef weights"
    ),
    "FeatureExpansion": Schema("estimators._expansions.FeatureExpansion", "features coef size"),
    "Features": Schema(
        "estimators._expansions.Features", "inputs feature_map weights linear views"
    ),
    "LeafPredictor": Schema(
        "estimators._leaf_predictor.LeafPredictor",
        "f covariates covariate_coef intercept typical_rows process stack leaves weight",
    ),
    "LeafExpansion": Schema("estimators._leaf_predictor.LeafExpansion", "function unit effects"),
    "CategoryEffects": Schema("_selection.effects.CategoryEffects", "columns values"),
    "LeafFunction": Schema(
        "_leaves.predictor.LeafFunction", "split partition rows coef expansions linear"
    ),
    "LeafVariance": Schema("_leaves.predictor.LeafVariance", "system core gamma"),
    "LeafSystem": Schema("_leaves.predictor.LeafSystem", "split partition rows scale basis"),
    "LandmarkSplit": Schema("_leaves.split.Split", "kernel landmarks half nugget"),
    "Partition": Schema(
        "_leaves.partition.Partition", "slots landmarks chart directions thresholds children"
    ),
    "Chart": Schema("_leaves.partition.Chart", "kernel origin axes"),
    # Uncertainty
    "Response": Schema("_selection.response.Response", "log_link lower upper atoms"),
    "Uncertainty": Schema(
        "_selection.uncertainty.Uncertainty", "usual imputations clusters within new_task drift"
    ),
    "Link": Schema(
        "_selection.probabilities.Link", "knots slopes offsets noise usual_variance drops"
    ),
    "Residuals": Schema(
        "_selection.intervals.Residuals",
        "values weight is_count usual_variance curves log_scales degrees_of_freedom unexplained",
        "least_variance",
    ),
    "NoiseCurve": Schema("_selection.noise.NoiseCurve", "which knots coef level task_sizes"),
    "Drift": Schema("_selection.drift.Drift", "column last span coef is_relative n_fits"),
    "Imputations": Schema("_selection.missing.Imputations", "columns draws"),
    "Clusters": Schema("_selection.repeats.Clusters", "columns origin factors points radius"),
    "LinearVariance": Schema("_selection.variance.LinearVariance", "columns mean factors"),
    "ProcessVariance": Schema("_selection.variance.ProcessVariance", "rows weight gamma"),
    "StackSample": Schema(
        "_selection.variance.StackSample",
        "positions weights constant varying inverse unexplained least",
    ),
    # Reading tables
    "Coding": Schema(
        "_tables.coding.Coding",
        "names source fills",
        *_retired("encoders times"),
        Field("kinds", "kinds", _old("codings:kinds")),
    ),
    "CodingWithoutFills": Schema("_io.old_codings.CodingWithoutFills", "names source fills kinds"),
    "Categories": Schema("_tables.categories.Categories", "lookup places codes n_numbers"),
    "Lookup": Schema("_tables.categories.Lookup", "texts meanings"),
    "Seasons": Schema("_tables.seasons.Seasons", "columns numbers names"),
    "Identifiers": Schema("_tables.identifiers.Identifiers", "units day_first values n_numbers"),
    "Measures": Schema("_tables.measures.Measures", "units day_first"),
}


def name_of(cls: type) -> str | None:
    """The name in a file of one of the library's classes."""
    # Comparing the last part first imports no module that is not in use.
    ending = f".{cls.__name__}"
    found = (
        x for x, schema in SCHEMAS.items() if schema.path.endswith(ending) and schema.cls is cls
    )
    return next(found, None)


def schema_of(cls: type) -> Schema:
    """The fields of a class, or of the library's class that it derives from. Others have none."""
    names = (name_of(base) for base in cls.__mro__ if base.__module__.startswith("ltk_jax."))
    return next((SCHEMAS[name] for name in names if name), Schema(""))
