"""Which methods a problem gets, quickest first. Each runs only if those before it fell short.

Each is a program of its own, so an eager call compiles no method that it does not reach.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import sequential_vmap

from ltk_jax._arguments import stopping_faults
from ltk_jax._inputs import Faults, any_fault, is_traced
from ltk_jax._jax import compiled, select
from ltk_jax._sparse import interior, least_squares, working_sets
from ltk_jax._sparse.interior import Attempt, Task
from ltk_jax._sparse.result import refusal_of

_Method = Callable[[Task], Attempt]


def solve(task: Task) -> tuple[Attempt, Faults, jax.Array]:
    """The best answer, what is wrong with the input, and the status that follows from that."""
    methods: list[_Method] = [
        module.attempt for module in (working_sets, least_squares) if module.suits(task.problem)
    ]
    first, *rest = *methods, interior.attempt
    best, faults, refusal = _begin(task, method=first)
    for method in rest:
        if not is_traced(best.settled) and np.asarray(best.settled):
            break
        is_rare = method is interior.attempt and least_squares.attempt in methods
        best = _go_on(task, best, method=method, is_rare=is_rare)
    return best, faults, refusal


def _detached(task: Task) -> Task:
    task = lax.stop_gradient(task)
    return task._replace(warm=jax.tree.map(lambda x: jnp.where(jnp.isfinite(x), x, 0), task.warm))


@compiled("method")
def _begin(task: Task, method: _Method) -> tuple[Attempt, Faults, jax.Array]:
    task = _detached(task)
    faults, empty = task.problem.faults(task.problem.column_squares())
    faults.update(stopping_faults(task.tol, task.max_iter))
    allowed = jnp.where(any_fault(faults), 0, task.max_iter)
    best = method(task._replace(max_iter=allowed))
    settled = best.settled | (best.solution.n_iter >= allowed)
    return best._replace(settled=settled), faults, refusal_of(faults, empty)


@compiled("method", "is_rare")
def _go_on(task: Task, best: Attempt, method: _Method, is_rare: bool) -> Attempt:
    """The next method's answer, unless that fails and the earlier one has the smaller gap."""

    def improve(task: Task, earlier: Attempt) -> Attempt:
        spent, gap = earlier.solution.n_iter, task.problem.gap
        later = method(task._replace(max_iter=jnp.where(earlier.settled, 0, task.max_iter - spent)))
        earlier_gap = jnp.nan_to_num(gap(earlier.solution), nan=jnp.inf, posinf=jnp.inf)
        kept = select(later.settled | (gap(later.solution) <= earlier_gap), later, earlier)
        spent += later.solution.n_iter
        solution = dataclasses.replace(kept.solution, n_iter=spent)
        return Attempt(kept.coef, solution, later.settled | (spent >= task.max_iter))

    # Under vmap a condition runs both branches, but a loop runs only if some member needs it.
    def if_needed(task: Task, best: Attempt) -> Attempt:
        return lax.while_loop(
            lambda state: state[0],
            lambda state: (jnp.asarray(False), improve(task, state[1])),
            (~best.settled, best),
        )[1]

    # What few members of a batch will need is better done for each alone.
    return (sequential_vmap(if_needed) if is_rare else if_needed)(
        _detached(task), lax.stop_gradient(best)
    )
