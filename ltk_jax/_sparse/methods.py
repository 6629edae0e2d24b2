"""Which methods a problem gets: descent where it suits, and else or after it an interior point.

Each is a program of its own, so an eager call that descent settles never compiles the other.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ltk_jax._base.compiling import compiled
from ltk_jax._base.inputs import Faults, any_fault, is_traced
from ltk_jax._base.pytrees import select
from ltk_jax._duality.arguments import stopping_faults
from ltk_jax._sparse import interior, least_squares, working_sets
from ltk_jax._sparse.interior import Attempt, Task
from ltk_jax._sparse.results import refusal_of

_Method = Callable[[Task], Attempt]


def solve(task: Task) -> tuple[Attempt, Faults, jax.Array]:
    """The best answer, what is wrong with the input, and the status that follows from that."""
    sure = least_squares.attempt if least_squares.suits(task.problem) else interior.attempt
    if not working_sets.suits(task.problem):
        return _begin(task, method=sure)
    best, faults, refusal = _begin(task, method=working_sets.attempt)
    if is_traced(best.settled) or not np.asarray(best.settled):
        best = _go_on(task, best, method=sure)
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


@compiled("method")
def _go_on(task: Task, best: Attempt, method: _Method) -> Attempt:
    """The second method's answer, unless that fails and the first has the smaller gap."""
    task = _detached(task)

    def improve(earlier: Attempt) -> Attempt:
        spent, gap = earlier.solution.n_iter, task.problem.gap
        later = method(task._replace(max_iter=jnp.where(earlier.settled, 0, task.max_iter - spent)))
        least = jnp.fmin(gap(later.solution), gap(earlier.solution))
        kept = select(later.settled | (gap(later.solution) == least), later, earlier)
        solution = dataclasses.replace(kept.solution, n_iter=spent + later.solution.n_iter)
        return Attempt(kept.coef, solution, jnp.asarray(True))

    # Under vmap a condition runs both branches, but a loop runs only if some member needs it.
    return lax.while_loop(lambda state: ~state.settled, improve, lax.stop_gradient(best))
