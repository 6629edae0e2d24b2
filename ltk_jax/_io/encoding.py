"""From a model to plain data: a tree of JSON values, and a list of arrays.

A value is stored whole or refused, so types are matched exactly: a subclass may hold more.
"""

import copyreg
import dataclasses
import datetime
import decimal
import inspect
import math
import sys
from collections import OrderedDict
from typing import Any

import jax
import numpy as np
import scipy.sparse

from ltk_jax._base.frozen import Frozen
from ltk_jax._base.inputs import is_traced
from ltk_jax._duality.bound import Status
from ltk_jax._io import frames, names, scikit_learn

# Types by their tags: those that are built from a list of items, and from a list of pairs.
SEQUENCES = {"tuple": tuple, "set": set, "frozenset": frozenset}
MAPPINGS = {"dict": dict, "ordered_dict": OrderedDict}
# Types that options such as `dtype=float` hold.
TYPES = {cls.__name__: cls for cls in (*np.sctypeDict.values(), bool, int, float, str, object)}
TYPES |= {"numpy.bool": np.bool_}
SPARSE = {
    name: getattr(scipy.sparse, name)
    for layout in ("bsr", "coo", "csc", "csr", "dia", "dok", "lil")
    for name in (f"{layout}_array", f"{layout}_matrix")
}


def _tag(cls: Any, types: dict[str, Any]) -> str | None:
    return next((tag for tag, known in types.items() if known is cls), None)


def is_named_tuple(cls: type) -> bool:
    return issubclass(cls, tuple) and hasattr(cls, "_fields")


def is_constructed(cls: type) -> bool:
    """Whether loading calls the class. Any other gets its attributes set, as by pickle."""
    is_own = cls.__module__.startswith("ltk_jax.") and dataclasses.is_dataclass(cls)
    return is_named_tuple(cls) or (is_own and not hasattr(cls, "get_params"))


def library_version(code: Any) -> tuple[str, Any]:
    """The library that a class or function comes from, and its version or None."""
    library = str(getattr(code, "__module__", "")).partition(".")[0]
    return library, getattr(sys.modules.get(library), "__version__", None)


def _is_code(value: Any) -> bool:
    is_wrapper = callable(value) and hasattr(value, "__wrapped__")
    return inspect.isroutine(value) or isinstance(value, type | np.ufunc) or is_wrapper


def _state(value: Any) -> dict[str, Any] | None:
    """The attributes that make up an object, or None if there is more to it."""
    cls = type(value)
    if is_named_tuple(cls):
        return None if getattr(value, "__dict__", None) else value._asdict()
    if is_constructed(cls):
        return {x.name: getattr(value, x.name) for x in dataclasses.fields(value) if x.init}
    try:
        reduced: list[Any] = [*value.__reduce_ex__(2), None]
        build, arguments, state, *items = reduced
    except (TypeError, ValueError):
        return None
    is_plain = build is vars(copyreg)["__newobj__"] and arguments == (cls,) and not any(items)
    if is_plain and dataclasses.is_dataclass(value) and not hasattr(value, "__dict__"):
        return {x.name: getattr(value, x.name) for x in dataclasses.fields(value)}
    if not is_plain or not hasattr(value, "__dict__") or not isinstance(state, dict | None):
        return None
    return dict(state or {})


class Refused(TypeError):
    """A part of a model that cannot be stored whole."""

    def __init__(self, where: str, value: Any, cure: str) -> None:
        super().__init__(f"{where} is a {type(value).__name__}, which cannot be saved: {cure}.")
        self.part = type(value).__name__


class Encoder:
    """`encode` collects the `arrays`, and the functions and classes that loading `needs`."""

    def __init__(self) -> None:
        self.arrays: list[np.ndarray] = []
        self.needs: dict[str, Any] = {}
        self._open: set[int] = set()
        self._numbers: dict[int, int] = {}  # by identity, so that a shared array is stored once

    def encode(self, value: Any, where: str) -> Any:
        """`where` names the value in messages."""
        if value is None or type(value) in (bool, int, str):
            return value
        if type(value) is float:
            return value if math.isfinite(value) else {"float": str(value)}
        if id(value) in self._open:
            raise Refused(where, value, "it contains itself. Use pickle")
        self._open.add(id(value))
        node = self._composite(value, where)
        self._open.remove(id(value))
        return node

    def _composite(self, value: Any, where: str) -> Any:
        cls = type(value)
        if cls is list:
            return [self.encode(item, f"{where}[{j}]") for j, item in enumerate(value)]
        if tag := _tag(cls, SEQUENCES):
            return {tag: self.encode(list(value), where)}
        if tag := _tag(cls, MAPPINGS):
            pairs = value.items()
            return {tag: [[self.encode(x, f"{where}[{p[0]!r}]") for x in p] for p in pairs]}
        if cls in (np.ndarray, np.memmap) or isinstance(value, np.generic | jax.Array):
            return self._array(value, where)
        if _is_code(value):
            return self._code(value, where)
        try:
            if found := _parts(value):
                return {found[0]: self.encode(found[1], where)}
        except TypeError as error:
            cause = f"it holds a {error.part}" if isinstance(error, Refused) else error
            raise Refused(where, value, f"{cause}. Convert it, or use pickle") from None
        return self._object(value, where)

    def _code(self, code: Any, where: str) -> dict[str, str]:
        if name := _tag(code, TYPES):
            return {"type": name}
        if name := scikit_learn.name_of(code):
            return {"sklearn": name}
        if self.needs.setdefault(code.__name__, code) != code:
            raise TypeError(
                f"{where} and another part of the model hold different things named "
                f"{code.__name__}, which loading could not tell apart. Rename one."
            )
        return {"need": code.__name__}

    def _object(self, value: Any, where: str) -> dict[str, Any]:
        cls, state = type(value), _state(value)
        name = names.name_of(cls)
        if state is None or (name is None and cls.__module__.startswith("ltk_jax.")):
            cure = "use a plain function, dataclass, list, dict or NumPy array, or use pickle"
            raise Refused(where, value, cure)
        if scikit_learn.REQUESTS in state:
            state[scikit_learn.REQUESTS] = scikit_learn.requests_as_data(
                state[scikit_learn.REQUESTS]
            )
        state = {x: self.encode(item, f"{where}.{x}") for x, item in state.items()}
        return {"object": [name or self._code(cls, where), *names.schema_of(cls).split(state)]}

    def _array(self, value: Any, where: str) -> dict[str, Any]:
        if is_traced(value):
            raise TypeError(f"{where} is being traced. Call save outside jit, vmap and grad.")
        if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            parts = [jax.random.key_data(value), str(jax.random.key_impl(value))]
            return {"key": self.encode(parts, where)}
        array = np.asarray(value)
        if array.dtype == object:
            return {"objects": [array.shape, self.encode(array.ravel().tolist(), where)]}
        if array.dtype.hasobject:
            raise Refused(where, value, f"its dtype is {array.dtype}. Convert it with astype")
        kind = "scalar" if isinstance(value, np.generic) else "numpy"
        tag, number = "jax" if isinstance(value, jax.Array) else kind, len(self.arrays)
        if array.dtype.isbuiltin == 2:  # Such as bfloat16, of which NumPy's format has no notion.
            self.arrays.append(array.view(f"u{array.itemsize}"))
            return {tag: [number, array.dtype.name]}
        if self._numbers.setdefault(id(array), number) == number:
            self.arrays.append(array)
        return {tag: self._numbers[id(array)]}


def _parts(value: Any) -> tuple[str, Any] | None:
    """The tag and the content of a value that is stored as simpler ones."""
    cls, library = type(value), type(value).__module__.partition(".")[0]
    if cls is Status:
        return "status", value.name
    if cls in (slice, range):
        return cls.__name__, [value.start, value.stop, value.step]
    if cls is bytes:
        return "bytes", np.frombuffer(value, np.uint8)
    if cls in (datetime.date, datetime.datetime) and getattr(value, "tzinfo", None) is None:
        return cls.__name__, value.isoformat()
    if cls is datetime.timedelta:
        return "timedelta", [value.days, value.seconds, value.microseconds]
    if cls is decimal.Decimal:
        return "decimal", str(value)
    if cls is Frozen:
        return "frozen", list(value.values)
    if isinstance(value, np.dtype):
        return "dtype", np.empty(0, value)
    if cls is np.ma.MaskedArray:
        return "masked", [value.data, value.mask, value.fill_value]
    if cls is np.random.RandomState and value.get_state(False)["bit_generator"] == "MT19937":
        return "random_state", value.get_state()
    if layout := _tag(cls, SPARSE):
        coo = value.tocoo()
        blocksize = getattr(value, "blocksize", None)
        return "sparse", [layout, coo.data, coo.coords, coo.shape, blocksize]
    if (library, cls.__name__) == ("sklearn", "Bunch"):
        return "bunch", list(map(list, value.items()))
    if library == "sklearn" and (loss := scikit_learn.loss_as_data(value)):
        return "sklearn_loss", loss
    if (library, cls.__name__) == ("scipy", "BSpline") and value.axis == 0:
        return "spline", [value.t, value.c, value.k, value.extrapolate]
    if library == "pandas":
        return "pandas", frames.pandas_as_data(value)
    if library == "polars":
        return "polars", frames.polars_as_data(value)
    return None
