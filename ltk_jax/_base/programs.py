"""The programs of a function: found in memory, else loaded from disk, else compiled.

JAX keeps a program for each shape, with megabytes of code and up to thousands of memory mappings,
of which Linux allows a process 65,530. It keeps them only while the traced function lives. So
`jit` gets a stand-in for each function, and dropping that frees the function's programs, and
leaves everyone else's alone.
"""

import contextlib
import functools
import itertools
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params
from jax.sharding import NamedSharding

from ltk_jax._base import cache
from ltk_jax._base.stored_programs import Entry, Program

# A program's code and mappings grow with its equations, of which a fit has some thousands.
MOST_EQUATIONS = 80_000
_LEAST_EQUATIONS = 100  # what the smallest program counts as
_LEAST_PROGRAMS = 16  # how many are kept, however large

_clock, _lock = itertools.count(), threading.Lock()
_everyones: weakref.WeakSet["Programs"] = weakref.WeakSet()


def _equations(jaxpr: Any) -> int:
    return sum(1 + sum(map(_equations, jaxprs_in_params(eqn.params))) for eqn in jaxpr.eqns)


@jax.tree_util.register_static
class _Call:
    """What `jit` tells apart in a call. Tracing one finds it again by `jit`'s own rules."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        leaves, self.structure = jax.tree.flatten((args, kwargs))
        self.traced = [i for i, leaf in enumerate(leaves) if isinstance(leaf, jax.core.Tracer)]
        for i in self.traced:
            aval = jax.typeof(leaves[i])
            leaves[i] = aval.shape, str(aval.dtype), aval.weak_type
        self.leaves = leaves
        self.programs: dict[Any, Program | None] = {}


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
        self._last_call = self._n_traces = 0
        self._release()
        with _lock:
            _everyones.add(self)

    def _release(self) -> None:
        @functools.wraps(self._function)
        def stand_in(*args: Any, **kwargs: Any) -> Any:
            self._n_traces += 1
            return self._function(*args, **kwargs)

        @functools.wraps(self._function)
        def identify(*args: Any, **kwargs: Any) -> _Call:
            return _Call(*args, **kwargs)

        jit = functools.partial(jax.jit, static_argnames=self._static_names)
        self._jitted = {x: jit(stand_in, compiler_options=own) for x, own in self._options.items()}
        self._identify, self._size = jit(identify), 0

    def call(
        self, is_eager: bool, chosen: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        self._last_call = next(_clock)
        if is_eager and self._name and not _needs_jit():
            call = self._identify.trace(*args, **kwargs).out_info
            leaves = jax.tree.leaves((args, kwargs))
            arrays = [leaves[i] for i in call.traced]
            if program := self._program(call, chosen, arrays):
                return program(*arrays)
        jitted, n_traces = self._jitted[chosen], self._n_traces
        result = jitted(*args, **kwargs)
        if self._n_traces != n_traces and not jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            self._count(_equations(jitted.trace(*args, **kwargs).jaxpr))
        return result

    def _count(self, equations: int) -> None:
        self._last_call = next(_clock)
        self._size += min(max(equations, _LEAST_EQUATIONS), MOST_EQUATIONS // _LEAST_PROGRAMS)
        release_beyond(MOST_EQUATIONS)

    def _program(self, call: _Call, chosen: str, arrays: list[Any]) -> Program | None:
        """The program for a call on one device, or None if it is not one for the disk."""
        if any(isinstance(x, jax.core.Tracer) for x in arrays):
            return None
        placed = frozenset(x.sharding for x in arrays if isinstance(x, jax.Array) and x.committed)
        key = chosen, placed, jax.config.jax_default_device  # type: ignore[attr-defined]
        if key not in call.programs:
            folder, program = cache.location(), None
            if folder and len(placed) < 2 and not any(isinstance(x, NamedSharding) for x in placed):
                program = self._stored(folder, call, self._options[chosen], repr(placed), arrays)
            call.programs[key] = program
        return call.programs[key]

    def _stored(
        self, folder: Path, call: _Call, options: dict[str, Any], device: str, arrays: list[Any]
    ) -> Program | None:
        # Whatever goes wrong with the disk or a file, the answer is to compile.
        try:
            entry = Entry(folder, (self._name, options, device, call.structure, call.leaves))
        except Exception:
            return None
        try:
            program = entry.load()
        except Exception:
            program = self._compile(call, options, arrays)
            with contextlib.suppress(Exception):
                entry.save(program)
        self._count(program.n_equations)
        return program

    def _compile(self, call: _Call, options: dict[str, Any], arrays: list[Any]) -> Program:
        """On lists of arrays, since a program would keep the keys of a dictionary as names."""
        structures = []

        def flat(*tracers: Any) -> list[Any]:
            given = dict(zip(call.traced, tracers, strict=True))
            leaves = [given.get(i, leaf) for i, leaf in enumerate(call.leaves)]
            args, kwargs = jax.tree.unflatten(call.structure, leaves)
            results, structure = jax.tree.flatten(self._function(*args, **kwargs))
            structures.append(structure)
            return results

        flat.__name__ = self._function.__name__
        traced = jax.jit(flat, compiler_options=options).trace(*arrays)
        return Program(traced.lower().compile(), structures[0], _equations(traced.jaxpr))


def release_beyond(equations: int) -> None:
    """Drop the programs of the functions that were called longest ago, until the rest fit."""
    with _lock:
        total = sum(programs._size for programs in _everyones)
        for programs in sorted(_everyones, key=lambda programs: programs._last_call):
            if total > equations and programs._size:
                total -= programs._size
                programs._release()
