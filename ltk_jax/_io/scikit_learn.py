"""What a file may name of scikit-learn without `needs`, and its objects that need special care."""

import importlib
import re
from typing import Any

# Each module's public names, and the further ones that its fitted objects hold.
_MODULES = {
    "_loss.link": ("IdentityLink", "Interval", "LogLink"),
    "_loss": (),
    "calibration": (
        "CalibratedClassifierCV",
        "_CalibratedClassifier",
        "_SigmoidCalibration",
        "_TemperatureScaling",
    ),
    "compose": (),
    "decomposition": (),
    "feature_selection": (),
    "impute._iterative": ("IterativeImputer", "_ImputerTriplet"),
    "impute": (),
    "isotonic": (),
    "linear_model": (),
    "metrics._scorer": ("_CurveScorer", "_MultimetricScorer", "_PassthroughScorer", "_Scorer"),
    "metrics": (),
    "model_selection": (),
    "multiclass": ("_ConstantPredictor",),
    "multioutput": (),
    "pipeline": (),
    "preprocessing": (),
}
# Its compiled losses, each of which is rebuilt from a few numbers.
_LOSSES = re.compile(
    r"_loss\._loss\.Cy[A-Za-z]+"
    r"|linear_model\._sgd_fast\.(ModifiedHuber|(Squared)?(Hinge|EpsilonInsensitive))"
)
REQUESTS = "_metadata_request"  # the attribute that `set_fit_request` and its like set


def find(name: str) -> Any:
    """The class or function "module.name". Raises `KeyError` if it is not on the list."""
    where, _, last = name.rpartition(".")
    further = _MODULES[where]
    module = importlib.import_module(f"sklearn.{where}")
    if last not in (*getattr(module, "__all__", ()), *further):
        raise KeyError(name)
    return vars(module)[last]


def name_of(code: Any) -> str | None:
    """The name under which `find` gives a class or function, if there is one."""
    for where in _MODULES:
        if f"{getattr(code, '__module__', '')}.".startswith(f"sklearn.{where}."):
            try:
                return name if find(name := f"{where}.{code.__name__}") is code else None
            except KeyError:
                return None
    return None


def loss_as_data(value: Any) -> list[Any] | None:
    """[name, numbers], if `value` is a compiled loss."""
    name = f"{type(value).__module__}.{type(value).__name__}".removeprefix("sklearn.")
    return [name, list(value.__reduce__()[1])] if _LOSSES.fullmatch(name) else None


def loss_from_data(name: str, numbers: list[float]) -> Any:
    if not _LOSSES.fullmatch(name):
        raise KeyError(name)
    where, _, last = name.rpartition(".")
    return vars(importlib.import_module(f"sklearn.{where}"))[last](*map(float, numbers))


def bunch(pairs: list[list[Any]]) -> Any:
    from sklearn.utils import Bunch

    return Bunch(**dict(pairs))


def requests_as_data(request: Any) -> dict[str, dict[str, Any]]:
    """The metadata that each method asks for. The object itself points back at its estimator."""
    methods = (name for name in vars(request) if name != "owner" and not name.startswith("_"))
    return {name: dict(getattr(request, name).requests) for name in methods}


def requests_from_data(owner: Any, methods: dict[str, dict[str, Any]]) -> Any:
    from sklearn.utils.metadata_routing import MetadataRequest

    request = MetadataRequest(owner=owner)
    for name, aliases in methods.items():
        for parameter, alias in aliases.items():
            getattr(request, name).add_request(param=parameter, alias=alias)
    return request
