"""The programs of a function: found in memory, else loaded from disk, else compiled.

JAX keeps a program for each shape, with megabytes of code and up to thousands of memory mappings,
of which Linux allows a process 65,530. It keeps them only while the traced function lives. So
`jit` gets a stand-in for each function, and dropping that frees the function's programs, and
leaves everyone else's alone.
"""

import contextlib
import functools
import inspect
import itertools
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import jaxprs_in_params
from jax.sharding import NamedSharding

from ltk_jax._base import cache
from ltk_jax._base.stored_programs import Entry, Program

# A program's code and mappings grow with its equations, of which a fit has some thousands.
MOST_EQUATIONS = 80_000
_LEAST_EQUATIONS = 100  # what the smallest program counts as
_LEAST_PROGRAMS = 16  # how many are kept, however large
_CONCRETE = jax.Array, np.ndarray, np.generic, int, float

_clock, _lock = itertools.count(), threading.Lock()
_everyones: weakref.WeakSet["Programs"] = weakref.WeakSet()


def _equations(jaxpr: Any) -> int:
    return sum(1 + sum(map(_equations, jaxprs_in_params(eqn.params))) for eqn in jaxpr.eqns)


@jax.tree_util.register_static
class _ProgramTable:
    """The programs that serve one state of JAX's settings, by their calls."""

    def __init__(self) -> None:
        self.programs: dict[Any, Program | None] = {}


class _Call(NamedTuple):
    """A call but for its arrays. A place is an argument's position or its keyword."""

    options: str
    places: tuple[Any, ...]
    structure: Any
    fixed: tuple[tuple[Any, Any], ...]


def _kind(leaf: Any) -> Any:
    """What decides a leaf's type and device, in less time than it takes to ask for those."""
    if isinstance(leaf, np.ndarray):
        return leaf.shape, leaf.dtype, getattr(leaf, "weak_type", False)
    if isinstance(leaf, int | float):
        return type(leaf), getattr(leaf, "dtype", None)
    if isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer):
        return leaf.aval, leaf.committed and leaf.sharding
    return type(leaf)


def _needs_jit() -> bool:
    """Whether the caller is debugging, or spreads the work over devices."""
    config: Any = jax.config
    is_debugging = config.jax_disable_jit or config.jax_debug_nans or config.jax_debug_infs
    return is_debugging or not jax.sharding.get_abstract_mesh().empty or jax.process_count() > 1


class Programs:
    """One function under `jax.jit`, with any of some sets of `options`. `name` is its place."""

    def __init__(
        self,
        function: Callable[..., Any],
        static_names: tuple[str, ...],
        options: dict[str, dict[str, Any]],
        name: str | None,
    ) -> None:
        self._function, self._static_names, self._options = function, static_names, options
        self._name = name
        parameters = enumerate(inspect.getfullargspec(inspect.unwrap(function)).args)
        self._static_places = [*(i for i, x in parameters if x in static_names), *static_names]
        self._last_call = self._n_traces = 0
        self._release()
        with _lock:
            _everyones.add(self)

    def _release(self) -> None:
        @functools.wraps(self._function)
        def stand_in(*args: Any, **kwargs: Any) -> Any:
            self._n_traces += 1
            return self._function(*args, **kwargs)

        jit = functools.partial(jax.jit, stand_in, static_argnames=self._static_names)
        self._jitted = {x: jit(compiler_options=own) for x, own in self._options.items()}
        # JAX traces this again, and so makes a new table, just when it would trace the function.
        self._table, self._size = jax.jit(lambda: _ProgramTable()), 0

    def call(
        self, is_eager: bool, chosen: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        self._last_call = next(_clock)
        if is_eager and self._name and not _needs_jit():
            traced = dict(enumerate(args)) | kwargs
            fixed = tuple((x, traced.pop(x)) for x in self._static_places if x in traced)
            leaves, structure = jax.tree.flatten(list(traced.values()))
            call = _Call(chosen, tuple(traced), structure, fixed)
            if program := self._program(call, leaves):
                return program(*leaves)
        jitted, n_traces = self._jitted[chosen], self._n_traces
        result = jitted(*args, **kwargs)
        if self._n_traces != n_traces and not jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            self._count(_equations(jitted.trace(*args, **kwargs).jaxpr))
        return result

    def _count(self, equations: int) -> None:
        self._last_call = next(_clock)
        self._size += min(max(equations, _LEAST_EQUATIONS), MOST_EQUATIONS // _LEAST_PROGRAMS)
        release_beyond(MOST_EQUATIONS)

    def _program(self, call: _Call, leaves: list[Any]) -> Program | None:
        """The program for a call on one device, or None if it is not one for the disk."""
        programs = self._table.trace().out_info.programs
        with contextlib.suppress(KeyError):
            return programs[call, *map(_kind, leaves)]
        if not all(isinstance(x, _CONCRETE) and not isinstance(x, jax.core.Tracer) for x in leaves):
            return None
        placed = {x.sharding for x in leaves if isinstance(x, jax.Array) and x.committed}
        types = tuple((x.shape, str(x.dtype), x.weak_type) for x in map(jax.typeof, leaves))
        if (signature := (call, types, repr(placed))) not in programs:
            is_single = len(placed) < 2 and not any(isinstance(x, NamedSharding) for x in placed)
            folder = cache.location() if is_single else None
            programs[signature] = folder and self._stored(folder, signature, leaves)
        programs[call, *map(_kind, leaves)] = programs[signature]
        return programs[signature]

    def _stored(self, folder: Path, signature: Any, leaves: list[Any]) -> Program | None:
        # Whatever goes wrong with the disk or a file, the answer is to compile.
        try:
            entry = Entry(folder, (self._name, signature))
        except Exception:
            return None
        try:
            program = entry.load()
        except Exception:
            program = self._compile(signature[0], leaves)
            with contextlib.suppress(Exception):
                entry.save(program)
        self._count(program.n_equations)
        return program

    def _compile(self, call: _Call, leaves: list[Any]) -> Program:
        """On lists of arrays, since a program would keep the keys of a dictionary as names."""
        structures = []

        def flat(*tracers: Any) -> list[Any]:
            values = jax.tree.unflatten(call.structure, tracers)
            given = dict(zip(call.places, values, strict=True)) | dict(call.fixed)
            args = [given.pop(i) for i in range(len(given)) if i in given]
            results, structure = jax.tree.flatten(self._function(*args, **given))
            structures.append(structure)
            return results

        flat.__name__ = self._function.__name__
        traced = jax.jit(flat, compiler_options=self._options[call.options]).trace(*leaves)
        return Program(traced.lower().compile(), structures[0], _equations(traced.jaxpr))


def release_beyond(equations: int) -> None:
    """Drop the programs of the functions that were called longest ago, until the rest fit."""
    with _lock:
        total = sum(programs._size for programs in _everyones)
        for programs in sorted(_everyones, key=lambda programs: programs._last_call):
            if total > equations and programs._size:
                total -= programs._size
                programs._release()
