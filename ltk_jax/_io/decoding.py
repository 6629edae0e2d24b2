"""From the plain data of a file to a model."""

import dataclasses
import datetime
import decimal
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
import scipy.sparse

from ltk_jax._base.frozen import Frozen
from ltk_jax._base.inputs import as_float
from ltk_jax._duality.bound import Status
from ltk_jax._io import frames, names, scikit_learn, sizes
from ltk_jax._io.encoding import MAPPINGS, SEQUENCES, SPARSE, TYPES, is_constructed


class UnknownName(Exception):
    """A tag, class or field that only a later release can have written."""


def _random_state(state: tuple[Any, ...]) -> np.random.RandomState:
    generator = np.random.RandomState()
    generator.set_state(state)
    return generator


def _sparse(layout: str, values: Any, coordinates: Any, shape: Any, blocksize: Any) -> Any:
    options = {} if blocksize is None else {"blocksize": blocksize}
    return SPARSE[layout](scipy.sparse.coo_array((values, coordinates), shape=shape), **options)


def _spline(parts: list[Any]) -> Any:
    from scipy.interpolate import BSpline

    return BSpline(*parts)


def _on_device(array: np.ndarray) -> Any:
    if array.dtype == np.float64:
        return as_float(array, "array")  # which warns if it must narrow
    narrowed = array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)
    would_wrap = array.dtype.kind in "iu" and not np.array_equal(narrowed, array)
    return array if would_wrap else jax.device_put(narrowed)


_ARRAYS: dict[str, Callable[[np.ndarray], Any]] = {
    "numpy": np.asarray,
    "scalar": lambda array: array[()],
    "jax": _on_device,
}
# By tag, how to build a value from its decoded content.
_BUILDERS: dict[str, Callable[[Any], Any]] = {
    **_ARRAYS,
    **SEQUENCES,
    **MAPPINGS,
    "float": float,
    "bytes": np.ndarray.tobytes,
    "date": datetime.date.fromisoformat,
    "datetime": datetime.datetime.fromisoformat,
    "timedelta": lambda parts: datetime.timedelta(*parts),
    "decimal": decimal.Decimal,
    "slice": lambda bounds: slice(*bounds),
    "range": lambda bounds: range(*bounds),
    "status": lambda name: Status[name],
    "frozen": lambda values: Frozen(*values),
    "type": lambda name: TYPES[name],
    "dtype": lambda empty: empty.dtype,
    "objects": lambda parts: np.fromiter(parts[1], object).reshape(parts[0]),
    "masked": lambda parts: np.ma.MaskedArray(parts[0], parts[1], fill_value=parts[2]),
    "sparse": lambda parts: _sparse(*parts),
    "spline": _spline,
    "key": lambda parts: jax.random.wrap_key_data(parts[0], impl=parts[1]),
    "random_state": _random_state,
    "pandas": lambda parts: frames.pandas_from_data(*parts),
    "polars": lambda parts: frames.polars_from_data(*parts),
    "bunch": scikit_learn.bunch,
    "sklearn": scikit_learn.find,
    "sklearn_loss": lambda parts: scikit_learn.loss_from_data(*parts),
}


@dataclasses.dataclass(frozen=True)
class Decoder:
    """`arrays` are by their number, and `needs` by name."""

    arrays: Mapping[int, np.ndarray]
    needs: Mapping[str, Any]
    allowance: sizes.Allowance

    def decode(self, node: Any) -> Any:
        if isinstance(node, list):
            return [self.decode(item) for item in node]
        if not isinstance(node, dict):
            return node
        ((tag, body),) = node.items()
        if tag == "object":
            return self._object(*body)
        if tag == "need":
            return self.needs[body]
        if tag in _ARRAYS:
            has_dtype = isinstance(body, list)
            content = self.arrays[body[0]].view(body[1]) if has_dtype else self.arrays[body]
        else:
            content = self.decode(body)
        if tag in SEQUENCES and not isinstance(content, list):
            raise TypeError(f"a {tag} must list its items")
        self.allowance.spend(sizes.of_value(tag, content))
        try:
            return _BUILDERS[tag](content)
        except KeyError as error:
            raise UnknownName(error.args[0]) from None

    def _class(self, name: Any) -> Any:
        if not isinstance(name, str):
            return self.decode(name)
        if name not in names.SCHEMAS:
            raise UnknownName(name)
        return names.SCHEMAS[name].cls

    def _object(self, name: Any, fields: dict[str, Any], others: dict[str, Any]) -> Any:
        cls = self._class(name)
        schema = names.schema_of(cls)
        if unknown := [field for field in fields if field not in schema.fields]:
            raise UnknownName(f"{cls.__name__}.{unknown[0]}")
        fields, others = ({x: self.decode(part[x]) for x in part} for part in (fields, others))
        return self._build(cls, others | schema.attributes(fields))

    def _build(self, cls: Any, state: dict[str, Any]) -> Any:
        if is_constructed(cls):
            self.allowance.spend(sizes.of_object(cls, state))
            return cls(**state)
        built = object.__new__(cls)
        if scikit_learn.REQUESTS in state:
            requests = scikit_learn.requests_from_data(built, state[scikit_learn.REQUESTS])
            state[scikit_learn.REQUESTS] = requests
        if not hasattr(built, "__dict__"):
            for name, value in state.items():
                object.__setattr__(built, name, value)
        else:  # scikit-learn's `__setstate__` warns if another version wrote the state.
            getattr(built, "__setstate__", vars(built).update)(state)
        return built
