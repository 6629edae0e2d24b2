"""The library's programs stay within a bound, and no one else's are touched."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ltk_jax._base import programs
from ltk_jax._base.compiling import OPTIONS, compiled

ROOM = 20  # for the smallest programs


@pytest.fixture(autouse=True)
def _little_room(monkeypatch):
    monkeypatch.setattr(programs, "MOST_EQUATIONS", ROOM * programs._LEAST_EQUATIONS)
    monkeypatch.setattr(programs, "_everyones", set())


def counted(jit):
    shapes = []

    def double(x):
        shapes.append(x.shape)
        return 2 * x

    return jit(double), shapes


def live_programs():
    gc.collect()
    return len(jax.devices()[0].client.live_executables())


@pytest.mark.parametrize("transform", [lambda f: f, jax.vmap], ids=["eager", "vmap"])
def test_old_programs_are_freed(transform):
    (double, shapes), before = counted(compiled()), live_programs()
    for size in range(2 * ROOM):
        np.testing.assert_array_equal(transform(double)(np.ones((1, size))), np.full((1, size), 2))
    assert len(shapes) == 2 * ROOM  # Counting traces nothing again.
    assert live_programs() - before <= ROOM


def test_the_callers_programs_stay():
    (ours, our_shapes), (theirs, their_shapes) = counted(compiled()), counted(jax.jit)
    around = jax.jit(lambda x: ours(x) + theirs(x))
    for size in range(2 * ROOM):
        ours(np.ones(size)), theirs(np.ones(2)), around(np.ones((1, 1)))
    ours(np.ones(0))
    assert our_shapes.count((0,)) == 2
    assert our_shapes.count((1, 1)) == 1
    assert their_shapes == [(2,), (1, 1)]


def test_the_function_that_was_called_longest_ago_goes_first():
    (idle, idle_shapes), (busy, busy_shapes), (many, _) = (counted(compiled()) for _ in range(3))
    busy(np.ones(1)), idle(np.ones(1))
    for size in range(ROOM - 1):
        busy(np.ones(1)), many(np.ones(size))
    busy(np.ones(1)), idle(np.ones(1))
    assert (len(busy_shapes), len(idle_shapes)) == (1, 2)


def test_a_program_larger_than_the_bound_is_kept():
    traces = []

    @compiled()
    def long(x):
        traces.append(x)
        for _ in range(programs.MOST_EQUATIONS + 1):
            jax.lax.neg(x)
        return x

    long(1.0), long(2.0)
    assert len(traces) == 1


def test_jit_can_be_switched_off():
    with jax.disable_jit():
        assert compiled()(lambda x: x if x > 0 else -x)(jnp.array(-2.0)) == 2


@pytest.mark.parametrize("backend", OPTIONS)
def test_this_compiler_knows_every_backends_options(backend):
    assert jax.jit(jnp.negative, compiler_options=OPTIONS[backend])(1.0) == -1


def test_a_static_keyword_may_follow_any_number_of_arrays():
    def pick(*arrays, place):
        return arrays[place]

    kept = programs.Programs(pick, ("place",), {"plain": {}}, "pick")
    assert [
        kept.call(True, "plain", (jnp.array(3), jnp.array(4)), {"place": i}) for i in (0, 1)
    ] == [3, 4]
