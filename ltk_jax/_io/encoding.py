"""Between a model and plain data: a tree of JSON values, and a list of arrays."""

import dataclasses
import importlib
import inspect
import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import scipy.sparse

from ltk_jax._base.frozen import Frozen
from ltk_jax._base.inputs import as_float, is_traced
from ltk_jax._duality.result import Status
from ltk_jax.constraints import Constraint

# The only modules whose classes a file can name. Those that load scikit-learn come last.
_MODULES = (
    "ltk_jax",
    "ltk_jax.losses",
    "ltk_jax.kernels",
    "ltk_jax.constraints",
    "ltk_jax.tasks",
    "ltk_jax.tuning",
    "ltk_jax.kernels._bank",
    "ltk_jax.operators._feature_map",
    "ltk_jax.estimators",
    "ltk_jax.estimators._views",
)


def _own_class(name: str) -> type | None:
    """The library's dataclass or named tuple of that name."""
    for module in _MODULES:
        found = vars(importlib.import_module(module)).get(name)
        if isinstance(found, type) and (dataclasses.is_dataclass(found) or _is_named_tuple(found)):
            return found
    return None


def _is_estimator(cls: type) -> bool:
    return hasattr(cls, "get_params")


def _is_named_tuple(cls: type) -> bool:
    return issubclass(cls, tuple) and hasattr(cls, "_fields")


def _state(value: Any) -> dict[str, Any] | None:
    """The attributes that make up an object, if it is of a kind that has no others."""
    if _is_estimator(type(value)):
        return vars(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value._asdict() if _is_named_tuple(type(value)) else None


class Encoder:
    """`encode` collects the `arrays`, and the functions and classes that loading `needs`."""

    def __init__(self) -> None:
        self.arrays: list[np.ndarray] = []
        self.needs: dict[str, Any] = {}

    def encode(self, value: Any, where: str) -> Any:
        """`where` names the value in messages."""
        if value is None or type(value) in (bool, int, str):
            return value
        if type(value) is float:
            return value if math.isfinite(value) else {"float": str(value)}
        if type(value) in (list, tuple):
            items = [self.encode(item, f"{where}[{j}]") for j, item in enumerate(value)]
            return items if type(value) is list else {"tuple": items}
        if isinstance(value, Mapping):
            pairs = value.items()
            return {"dict": [[self.encode(x, f"{where}[{p[0]!r}]") for x in p] for p in pairs]}
        if isinstance(value, Status):
            return {"status": value.name}
        if isinstance(value, slice | range):
            bounds = [value.start, value.stop, value.step]
            return {type(value).__name__: self.encode(bounds, where)}
        if isinstance(value, Frozen):
            return {"frozen": self.encode(list(value.values), where)}
        if isinstance(value, np.random.RandomState):
            return {"random_state": self.encode(value.get_state(), where)}
        if scipy.sparse.issparse(value):
            coo = value.tocoo()
            return {"sparse": self.encode([coo.data, coo.row, coo.col, coo.shape], where)}
        if inspect.isroutine(value) or inspect.isclass(value) or _is_wrapped_function(value):
            return {"need": self._need(value, where)}
        if (state := _state(value)) is not None:
            return self._object(type(value), state, where)
        if hasattr(value, "__array__"):
            return self._array(value, where)
        raise TypeError(
            f"{where} is a {type(value).__name__}, which cannot be saved as data. Use a plain "
            "function, a dataclass or an array in its place, or use pickle."
        )

    def _need(self, code: Any, where: str) -> str:
        if self.needs.setdefault(code.__name__, code) is not code:
            raise TypeError(
                f"{where} and another part of the model hold different things named "
                f"{code.__name__}, which loading could not tell apart. Rename one."
            )
        return code.__name__

    def _object(self, cls: type, state: dict[str, Any], where: str) -> dict[str, Any]:
        is_own = cls.__module__.startswith("ltk_jax.")
        if is_own and _own_class(cls.__name__) is not cls:
            raise TypeError(f"{where} is a {cls.__name__}, which cannot be saved. Use pickle.")
        fields = {name: self.encode(item, f"{where}.{name}") for name, item in state.items()}
        return {"object": [cls.__name__ if is_own else {"need": self._need(cls, where)}, fields]}

    def _array(self, value: Any, where: str) -> dict[str, Any]:
        if is_traced(value):
            raise TypeError(f"{where} is being traced. Call save outside jit, vmap and grad.")
        array = np.asarray(value)
        if array.dtype.hasobject:
            return {"objects": [array.shape, self.encode(array.ravel().tolist(), where)]}
        self.arrays.append(array)
        kind = "scalar" if isinstance(value, np.generic) else "numpy"
        return {"jax" if isinstance(value, jax.Array) else kind: len(self.arrays) - 1}


def _is_wrapped_function(value: Any) -> bool:
    return callable(value) and hasattr(value, "__wrapped__")


@dataclasses.dataclass(frozen=True)
class Decoder:
    """`arrays` are by their number as text, and `needs` by name."""

    arrays: Mapping[str, np.ndarray]
    needs: Mapping[str, Any]

    def decode(self, node: Any) -> Any:
        if isinstance(node, list):
            return [self.decode(item) for item in node]
        if not isinstance(node, dict):
            return node
        ((tag, body),) = node.items()
        if tag == "object":
            return self._object(*body)
        if tag in ("numpy", "scalar", "jax"):
            return self._array(tag, self.arrays[str(body)])
        body = self.decode(body)
        match tag:
            case "float" | "tuple" | "dict":
                return {"float": float, "tuple": tuple, "dict": dict}[tag](body)
            case "slice" | "range" | "frozen":
                return {"slice": slice, "range": range, "frozen": Frozen}[tag](*body)
            case "status":
                return Status[body]
            case "need":
                return self.needs[body]
            case "objects":
                return np.fromiter(body[1], object).reshape(body[0])
            case "sparse":
                return scipy.sparse.coo_array((body[0], (body[1], body[2])), shape=body[3])
            case "random_state":
                generator = np.random.RandomState()
                generator.set_state(body)
                return generator
        raise ValueError(f"unknown tag {tag!r}")

    def _array(self, tag: str, array: np.ndarray) -> Any:
        if tag == "jax":
            return as_float(array, "array") if array.dtype.kind == "f" else jax.device_put(array)
        return array[()] if tag == "scalar" else array

    def _object(self, name: Any, fields: dict[str, Any]) -> Any:
        cls: Any = _own_class(name) if isinstance(name, str) else self.needs[name["need"]]
        if cls is None:
            raise ValueError(f"this version of ltk_jax has no class {name}")
        state = {field: self.decode(value) for field, value in fields.items()}
        if _is_estimator(cls) or issubclass(cls, Constraint):
            # Their constructors do not take all of their state. A later field has its default.
            built = object.__new__(cls)
            vars(built).update(state)
            return built
        return cls(**state)
