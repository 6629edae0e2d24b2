"""A bound on the programs that the library keeps, which leaves everyone else's alone.

JAX keeps a program for each shape, with megabytes of code and up to thousands of memory mappings,
of which Linux allows a process 65,530. It keeps them only while the traced function lives. So
`jit` gets a stand-in for each function, and dropping that frees the function's programs.
"""

import functools
import itertools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params

# A program's code and mappings grow with its equations, of which a fit has some thousands.
MOST_EQUATIONS = 80_000
_LEAST_EQUATIONS = 100  # what the smallest program counts as
_LEAST_PROGRAMS = 16  # how many are kept, however large

_clock, _lock = itertools.count(), threading.Lock()
_everyones: weakref.WeakSet["Programs"] = weakref.WeakSet()


def _equations(jaxpr: Any) -> int:
    return sum(1 + sum(map(_equations, jaxprs_in_params(eqn.params))) for eqn in jaxpr.eqns)


class Programs:
    """One function under `jax.jit`, with `options` or without. Only a call that traces counts."""

    def __init__(
        self, function: Callable[..., Any], static_names: tuple[str, ...], options: dict[str, Any]
    ) -> None:
        self._function, self._static_names, self._options = function, static_names, options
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
        self._jitted, self._size = (jit(), jit(compiler_options=self._options)), 0

    def call(self, with_options: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        jitted, n_traces = self._jitted[with_options], self._n_traces
        result = jitted(*args, **kwargs)
        self._last_call = next(_clock)
        if self._n_traces != n_traces and not jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            size = max(_equations(jitted.trace(*args, **kwargs).jaxpr), _LEAST_EQUATIONS)
            self._size += min(size, MOST_EQUATIONS // _LEAST_PROGRAMS)
            release_beyond(MOST_EQUATIONS)
        return result


def release_beyond(equations: int) -> None:
    """Drop the programs of the functions that were called longest ago, until the rest fit."""
    with _lock:
        total = sum(programs._size for programs in _everyones)
        for programs in sorted(_everyones, key=lambda programs: programs._last_call):
            if total > equations and programs._size:
                total -= programs._size
                programs._release()
