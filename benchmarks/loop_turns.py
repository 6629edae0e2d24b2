"""Count the turns of a program's loops, each of which an accelerator's host has to drive."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax

# Where each kind of loop takes its body.
_BODY = {"while_loop": 1, "fori_loop": 2, "scan": 0, "map": 0}


@contextlib.contextmanager
def as_on_an_accelerator() -> Iterator[None]:
    """What is traced meanwhile takes an accelerator's branch wherever it has one."""

    def choose(*arguments: Any, default: Callable[..., Any], **_: Any) -> Any:
        return default(*arguments)

    slow_loops = mock.patch("ltk_jax._numerics.scalar_loops.ARE_QUICK", False)
    with mock.patch("jax.lax.platform_dependent", choose), slow_loops:
        yield


def count_turns(call: Callable[[], Any]) -> int:
    """The turns of all the loops in `call`, which must not have been traced before."""
    turns = []

    def counting(loop: Callable[..., Any], place: int) -> Callable[..., Any]:
        def counted(*arguments: Any, **options: Any) -> Any:
            def body(*state: Any) -> Any:
                jax.debug.callback(lambda: turns.append(None))
                return arguments[place](*state)

            return loop(*arguments[:place], body, *arguments[place + 1 :], **options)

        return counted

    loops = {name: counting(getattr(jax.lax, name), place) for name, place in _BODY.items()}
    with mock.patch.multiple("jax.lax", **loops):
        jax.block_until_ready(call())
        jax.effects_barrier()
    return len(turns)
