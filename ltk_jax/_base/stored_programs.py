"""A compiled program as bytes, under a name that covers everything on which it depends.

Arrays are a program's arguments, so it holds none of their values. Its results may carry names
from its arguments, such as those of columns. They are stored as places in the next caller's.
"""

import copyreg
import functools
import hashlib
import importlib.metadata
import io
import os
import pickle
import platform
import re
import sys
import time
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import jaxlib
import numpy as np
import scipy
from jax.experimental import serialize_executable

from ltk_jax._base import cache
from ltk_jax._base.frozen import Frozen

# Code from anywhere else is the user's, and could change without changing its name.
_VERSIONED = {"ltk_jax", "jax", "jaxlib", "numpy", "scipy", "optax", "builtins", "collections"}
# Read on import, since the package may be upgraded while a process runs.
_IMPORT_TIME, _SOURCES = time.time(), sorted(Path(__file__).parents[1].rglob("*.py"))
_CODE = hashlib.sha256(b"".join(map(Path.read_bytes, _SOURCES))).digest()
_SETTINGS = sorted(
    name
    for name in jax.config.values
    if hasattr(jax.config, name) and not re.search("_log_|_logging|_cache", name)
)


def name_of(function: Any) -> str | None:
    """A function's place in the code, if that alone says what it does."""
    name = f"{function.__module__}.{getattr(function, '__qualname__', '<none>')}"
    return name if name.partition(".")[0] in _VERSIONED and "<" not in name else None


class Program(NamedTuple):
    """An executable from a list of arrays to a list of arrays, and the tree that those fill."""

    executable: jax.stages.Compiled
    structure: Any
    n_equations: int

    def __call__(self, *leaves: Any) -> Any:
        return jax.tree.unflatten(self.structure, self.executable(*leaves))


@functools.cache
def _machine() -> str:
    """The software and the hardware. XLA compiles for a processor's features and its cores."""
    processor: Any = platform.node()
    if sys.platform == "linux":
        with open("/proc/cpuinfo") as file:
            first = re.findall(r"(?m)^(?:model name|flags|Features|CPU part).*", file.read(8192))
        processor = sorted(set(first)), len(os.sched_getaffinity(0))
    versions = [module.__version__ for module in (jax, jaxlib, np, scipy)]
    versions += [importlib.metadata.version("optax"), sys.version]
    devices = [(x.device_kind, x.client.platform_version) for x in jax.devices()]
    flags = [os.environ.get(name) for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")]
    return repr((_CODE, versions, flags, platform.machine(), processor, devices))


@functools.cache
def _prepare_lapack() -> None:
    """JAX finds LAPACK when it first lowers a call to it. Until then, a loaded call crashes."""
    traced = jax.jit(jax.lax.linalg.cholesky).trace(jax.ShapeDtypeStruct((2, 2), jnp.float32))
    traced.lower(lowering_platforms=("cpu",))


@functools.cache
def _types_survive() -> bool:
    """Whether a loaded program's results have the types that `jit` has seen before."""
    aval = jax.typeof(np.float32(0))
    if pickle.loads(pickle.dumps(aval)) != aval:
        # JAX 0.12 pickles a copy of the singleton `AutoLayout`, and not its name.
        copyreg.pickle(type(aval.layout), repr)
    return bool(pickle.loads(pickle.dumps(aval)) == aval)


class _Signature(pickle.Pickler):
    """Pickles only what stands for itself, and notes the names and arrays that it meets."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.fast = True  # Without a memo, equal values give equal bytes.
        self.labels: dict[Any, int] = {}

    def persistent_id(self, value: Any) -> None:
        if isinstance(value, str | Frozen):
            self.labels.setdefault(value, len(self.labels))

    def reducer_override(self, value: Any) -> Any:
        owner = value if isinstance(value, type | FunctionType) else type(value)
        if owner.__module__.partition(".")[0] not in _VERSIONED:
            raise pickle.PicklingError(f"{owner} is the user's.")
        return NotImplemented


class _Writer(pickle.Pickler):
    """Writes the names that a signature met as their places in it, and refuses arrays."""

    def __init__(self, file: io.BytesIO, labels: dict[Any, int]) -> None:
        super().__init__(file)
        self._labels = labels

    def persistent_id(self, value: Any) -> int | None:
        if isinstance(value, np.ndarray):
            raise pickle.PicklingError("An array could hold the user's data.")
        return self._labels.get(value) if isinstance(value, str | Frozen) else None


class _Reader(pickle.Unpickler):
    """Reads what `_Writer` wrote, with the names of this caller's signature."""

    def __init__(self, content: bytes, labels: dict[Any, int]) -> None:
        super().__init__(io.BytesIO(content))
        self._labels = list(labels)

    def persistent_load(self, place: int) -> Any:
        return self._labels[place]


class Entry:
    """The place in `folder` of the program with this signature, which is any picklable value."""

    def __init__(self, folder: Path, signature: Any) -> None:
        settings = repr([(name, getattr(jax.config, name)) for name in _SETTINGS])
        (pickler := _Signature(file := io.BytesIO())).dump((signature, settings, _machine()))
        self._folder, self._labels = folder, pickler.labels
        self._name = hashlib.sha256(file.getvalue()).hexdigest()

    def load(self) -> Program:
        reader = _Reader(cache.read(self._folder, self._name), self._labels)
        (code, ins, outs), backend, device_id, *rest = reader.load()
        if backend == "cpu":
            _prepare_lapack()
        devices = [device for device in jax.devices(backend) if device.id == device_id]
        executable = serialize_executable.deserialize_and_load(code, ins, outs, backend, devices)
        return Program(executable, *rest)

    def save(self, program: Program) -> None:
        if any(source.stat().st_mtime > _IMPORT_TIME for source in _SOURCES):
            return  # A module that was imported late may not be the one in the name.
        if jax.config.jax_compilation_cache_dir:  # type: ignore[attr-defined]
            return  # What JAX has loaded from its own cache, it serialises without the code.
        if not _types_survive():
            return
        (device,) = program.executable.runtime_executable().local_devices()  # type: ignore[union-attr]
        serialized = serialize_executable.serialize(program.executable)
        writer = _Writer(file := io.BytesIO(), self._labels)
        writer.dump((serialized, device.platform, device.id, *program[1:]))
        cache.write(self._folder, self._name, file.getvalue())
