"""The Lasso and the Group Lasso on a CPU: Newton steps on a working set, by coordinate descent.

A step reads the working columns twice, and its sweeps read only their Hessian. That is held in
float32, and is kept for as long as the steps converge quickly. A round solves for a few gammas in
turn, and one product with X then certifies them all and ranks the columns for the next round.
Under the square loss a path holds the Hessian exactly, so that its points need no steps.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ltk_jax._base.arrays import divide, root
from ltk_jax._base.pytrees import select
from ltk_jax._duality.bound import relative_gap
from ltk_jax._numerics import scalar_loops
from ltk_jax._numerics.coordinate_descent import Position, minimise
from ltk_jax._numerics.momentum import Point, ahead
from ltk_jax._sparse import proximal
from ltk_jax._sparse.arguments import SparseArguments
from ltk_jax._sparse.matrices import SparseMatrix
from ltk_jax._sparse.problem import Answer, SparseProblem, Stretch
from ltk_jax._sparse.tiles import ScannedColumns
from ltk_jax._sparse.working_set import WIDTH, FactoredTiles, Slots, SparseTiles, Tiles
from ltk_jax.losses import Cox, Logistic, Poisson, Square

_CURVED = Square, Logistic, Poisson, Cox  # The other losses may be flat in most rows.
_CAPACITIES = 768, 2560  # The Hessian's memory is cleared in each call, so a small one goes first.
_FACTORED_CAPACITIES = 4096, 16384  # In these, sweeps read the columns themselves.
_SPARSE_CAPACITIES = 448, 16384  # In the second, sweeps read the entries of X.
_SMALL = 2**14  # entries, up to which proximal gradient is as quick for one fit and compiles sooner
_LARGE = 2**21  # entries, beyond which it pays to take more columns than to scan again
# The share of a capacity that the support may take; and along a path, if a larger one follows.
_FULL, _OUTGROWN = 0.9, 0.6
_LOOP_COST = 10  # A loop over a sparse column costs as much as scattering so many entries.
_LARGE_GROUP = 32  # columns, beyond which a group's steps in a sweep are too short
_MOST_STEPS = 50
_SLOW = 0.25  # A step that leaves this share of the violation asks for a new Hessian.
_ROUGH = 0.01  # the share of the violation that a round leaves while the support is growing
_SWEEPS_OF_A_ROUND = 10
_MARGIN = 0.3  # The gap is at most about twice the violation.


class Capacity(NamedTuple):
    """The most columns in a working set, whether their Hessian `is_formed`, and when it is full."""

    size: int
    is_formed: bool
    share: float = _FULL


def _suits(given: SparseArguments) -> bool:
    constraint, (risk, _, units, _), parts = given.constraint, given.standard, given.parts
    is_lasso = constraint._is_separable and constraint._is_cone(given.shape[1]) and units.priced
    ties_parts = given.ridge is not None and parts is not None and parts.source is not None
    is_curved = isinstance(risk.loss, _CURVED) and risk.y.shape[1] == 1
    return scalar_loops.suit(given.X.values) and is_lasso and is_curved and not ties_parts


def capacities(given: SparseArguments, n_fits: int) -> list[Capacity]:
    """The working sets to try in turn, or none if proximal gradient suits the call better."""
    (m, d), X = given.shape, given.X
    if not _suits(given) or (n_fits == 1 and m * d <= _SMALL):
        return []
    is_grouped = given.constraint._weight_index(d) is not None
    is_sparse = isinstance(X, SparseMatrix)
    most, sizes = min(d, 2 * (m + WIDTH)), [Capacity(size, True) for size in _CAPACITIES]
    most_grouped = min(d, 4 * most)  # The columns in use may outnumber the rows.
    if is_grouped and most < d and m < _CAPACITIES[0]:
        is_fine = d <= _LARGE_GROUP * given.constraint._n_weights(d)
        pays = not is_sparse and (n_fits > 1 or (is_fine and m * d > _LARGE // 4))
        return [Capacity(min(most_grouped, _CAPACITIES[-1]), False)] * pays
    # A large Hessian repays its cost only along a path, or for least squares on a tall X.
    if not is_sparse and n_fits == 1 and (m < d or not given.standard.risk.is_square):
        most = most_grouped if is_grouped else most
        sizes[1:] = (Capacity(size, False) for size in _FACTORED_CAPACITIES)
    if is_sparse and not is_grouped and not isinstance(given.standard.risk.loss, Cox):
        sizes = [Capacity(_SPARSE_CAPACITIES[0], True), Capacity(_SPARSE_CAPACITIES[1], False)]
        sizes = sizes[X.values.size > _LARGE and d > sizes[0].size :]  # It would take more scans.
    if is_sparse and m * WIDTH > max(2**22, 8 * X.values.size):  # A dense tile would dwarf X.
        sizes = [x for x in sizes if not x.is_formed]
    sizes = sizes[: 1 + sum(x.size < most for x in sizes)]
    if n_fits > 1 and len(sizes) > 1:
        sizes[0] = sizes[0]._replace(share=_OUTGROWN)
    return [x._replace(size=min(x.size, most)) for x in sizes]


class _Trail(NamedTuple):
    """The last point that stands; and for the next, its start and each column's promise."""

    last: Point
    start: Point
    promise: jax.Array  # above 1 where a column would join the support


class _Ledger(NamedTuple):
    """All that has been settled, and how the first gamma that has not been is faring."""

    trail: _Trail
    tiles: Slots
    answers: Answer
    done: jax.Array
    error: jax.Array
    objective: jax.Array
    budget: jax.Array  # of sweeps
    n_rounds: jax.Array
    is_full: jax.Array
    goes_on: jax.Array


def _trail(problem: SparseProblem, last: Point, start: Point) -> _Trail:
    pull = problem.columns.correlate(-jax.grad(problem.risk.value)(start.z)) / problem.gamma
    promise = problem.squares(problem.admissible(pull))
    last = select(jnp.any(last.coef != 0), last, start)
    return _Trail(last, start, problem.constraint._spread(promise, problem.n_columns))


def _grown(
    view: Tiles, tiles: Slots, trail: _Trail, share: float
) -> tuple[Slots, jax.Array, jax.Array]:
    """With the most promising columns; whether many still wait; and whether it has no room."""
    problem, width, d = view.problem, view.width, view.problem.n_columns
    if view.is_whole:
        return tiles, jnp.asarray(False), jnp.asarray(False)

    def by_group(flags: jax.Array) -> jax.Array:
        return problem.constraint._spread(problem.constraint._pool(flags.astype("int32")) > 0, d)

    used = by_group((trail.last.coef != 0)[:, 0] | (trail.start.coef != 0)[:, 0])
    held = view.to_columns(tiles, jnp.ones(tiles.places.size, bool))
    cut = by_group(held) & ~held  # The last tile may have ended within a group.
    waiting = ~held & ~used & (trail.promise > 1)
    n_used, n_waiting, n_owed = (jnp.sum(x, dtype="int32") for x in (used, waiting, used & ~held))
    # The set may double. On a large X, it may grow by as much as costs about one scan.
    least = max(2 * width, round(3 * d**0.5) * (view.X.values.size > 4 * _LARGE))
    n_new = jnp.minimum(n_waiting, jnp.maximum(n_used, least))
    first, last = tiles.n_tiles, jnp.maximum(tiles.n_tiles - (n_owed + n_new) // -width, 1)
    if (size := tiles.places.size) < d:  # Once it is mostly idle, or has no room, it starts again.
        afresh = (last > first) & (last > jnp.minimum(view.count, 3 * n_used // width + 3))
        first, held, cut = first * ~afresh, held & ~afresh, cut & ~afresh
        last = jnp.where(afresh, -((n_used + n_new + n_used // 4) // -width), last)
    rank = jnp.where(used, 1e35, jnp.fmin(trail.promise, 1e30))
    rank = jnp.where(held, -jnp.inf, jnp.where(cut, jnp.inf, rank))
    tiles = view.filled(tiles, rank, first, jnp.minimum(last, view.count))
    # Where a scan costs less than the sweeps, any column that joins is a reason to look again soon.
    sweeps = _SWEEPS_OF_A_ROUND * width * n_used.astype("float32") * tiles.n_tiles.astype("float32")
    few = jnp.where(sweeps > view.X.values.size + 10 * sum(problem.shape), n_used // 64, width)
    is_growing = n_waiting > jnp.minimum(n_new, few)
    return tiles, is_growing & (tiles.n_tiles * width < d), (n_used > share * size) & (size < d)


class _Restriction:
    """The problem on one working set. A point has a coefficient for each slot."""

    def __init__(self, view: Tiles, tiles: Slots) -> None:
        self.view, self.risk = view, view.problem.risk
        self.norms, self.ridges = view.norms(tiles), view.ridges(tiles)

    def gradients(self, tiles: Slots, x: jax.Array, slope: jax.Array) -> tuple[jax.Array, ...]:
        """In the coefficients, and in what is not penalised."""
        return self.view.correlate(tiles, slope) + self.ridges * x, self.view.basis.T @ slope[:, 0]

    def profiled(self, tiles: Slots, gradient: jax.Array, totals: jax.Array) -> jax.Array:
        return gradient - jnp.sum(tiles.levels * totals, axis=2).ravel()

    def level_move(self, tiles: Slots, move: jax.Array, totals: jax.Array) -> jax.Array:
        """The intercept's move that goes with one in the coefficients."""
        level = -(tiles.inverse @ totals) - move @ tiles.levels.reshape(len(move), -1)
        zero = self.risk.zero_intercept()
        return level.reshape(zero.shape) if self.risk.has_unpenalised else zero

    def points(self, tiles: Slots, coefs: jax.Array, intercepts: jax.Array) -> Point:
        """For each of a stack, with its predictions."""
        levels = jax.vmap(self.risk.unpenalised)(intercepts).reshape(len(coefs), -1)
        return Point(coefs, intercepts, (self.view.apply(tiles, coefs) + levels)[..., None])

    def searched(self, start: Point, slope: jax.Array, move: Point, gamma: jax.Array) -> Any:
        """A point along the move that is not far past the lowest, and the loss's slope there."""
        change = gamma * self.norms.change(start.coef, start.coef + move.coef)
        rounding = 8 * jnp.finfo(gamma.dtype).eps * gamma * jnp.sum(jnp.abs(start.coef))

        def rate(length: Any, slope: jax.Array) -> jax.Array:
            of_ridge = self.ridges * (start.coef + length * move.coef) * move.coef
            return jnp.sum(slope * move.z) + jnp.sum(of_ridge) + change

        def shorten(state: Any) -> Any:
            length = state[1]
            slope = jax.grad(self.risk.value)(start.z + length * move.z)
            stands = (last := rate(length, slope)) <= jnp.abs(first) / 2 + rounding
            share = jnp.fmin(jnp.fmax(first / (first - last), 0.1), 0.7)
            return stands | (length < 1e-9), length * jnp.where(stands, 1, share), slope

        first, state = rate(0, slope), (jnp.asarray(False), jnp.ones_like(gamma), slope)
        _, length, slope = lax.while_loop(lambda state: ~state[0], shorten, state)
        return jax.tree.map(lambda x, dx: x + length * dx, start, move), slope

    def solve(
        self, tiles: Slots, start: Point, gamma: jax.Array, goal: jax.Array, budget: jax.Array
    ) -> tuple[Slots, Point, jax.Array]:
        """Newton's method, until the violation is at most `goal`."""
        risk, values = self.risk, tiles.values
        # The share of the violation that a step's sweeps leave: less where they are cheap.
        share = (tiles.n_tiles * self.view.width).astype(gamma.dtype) / len(risk.y) / 4
        share = jnp.clip(share, *(1e-5, 1e-5) if risk.is_square else (1e-3, 0.1))

        def measured(point: Point, slope: jax.Array) -> tuple[Any, ...]:
            gradient, totals = self.gradients(tiles, point.coef, slope)
            violation = self.norms.violation(Position(point.coef, gradient), gamma)
            if risk.has_unpenalised:
                size = jnp.sum(divide(slope**2, risk.weight)) * jnp.sum(risk.weight)
                violation = jnp.maximum(violation, root(divide(totals @ totals, size)))
            return point, slope, gradient, totals, violation

        def advance(state: tuple[Any, ...]) -> tuple[Any, ...]:
            known, (point, slope, gradient, totals, violation), budget, count = state
            known = self.view.measured(known._replace(values=values), point.z)
            here = Position(point.coef, self.profiled(known, gradient, totals))
            model, aim = self.view.quadratic(known, self.norms), share * violation
            best, budget = minimise(model, here, gamma, jnp.maximum(aim, goal / 2), budget)
            level = self.level_move(known, step := best.x - here.x, totals)
            move = self.points(known, step[None], level[None])
            found = measured(*self.searched(point, slope, _member(move, 0), gamma))
            is_slow = ~(found[-1] < _SLOW * violation)
            if not risk.is_square:
                is_stale = is_slow & (found[-1] > goal)
                known = known._replace(n_known=jnp.where(is_stale, 0, known.n_known))
            # A step that gains nothing counts for several, since rounding may be all that is left.
            several = _MOST_STEPS // (2 if risk.is_square else 6)
            count += jnp.where(found[-1] < violation, 1, several)
            return known._replace(values=None), found, budget, count

        def goes_on(state: tuple[Any, ...]) -> jax.Array:
            return (state[1][-1] > goal) & (state[2] > 0) & (state[3] < _MOST_STEPS)

        first = measured(start, jax.grad(risk.value)(start.z))
        state = tiles._replace(values=None), first, budget, jnp.int32(0)
        tiles, found, budget, _ = lax.while_loop(goes_on, advance, state)
        return tiles._replace(values=values), found[0], budget

    def along(
        self, tiles: Slots, trail: _Trail, legs: jax.Array, goal: jax.Array, budgets: jax.Array
    ) -> tuple[Slots, Any, jax.Array]:
        """The coefficients and intercept for each of `legs`, and what is left of their budgets."""
        view, risk, values = self.view, self.risk, tiles.values
        last, start = (x._replace(coef=view.to_slots(tiles, x.coef[:, 0])) for x in trail[:2])
        gammas, reaches = legs[:-1, 0], legs[1:, 1]
        if len(gammas) == 1:
            tiles, point, left = self.solve(tiles, start, gammas[0], goal, budgets[0])
            return tiles, jax.tree.map(lambda x: x[None], point[:2]), left[None]

        def by_steps(state: Any, leg: Any) -> Any:
            tiles, point, left = self.solve(state[0]._replace(values=values), state[2], *leg[1:])
            following = ahead(state[1], point, leg[0])
            return (tiles._replace(values=None), point, following), (point[:2], left)

        def by_sweeps(state: Any, leg: Any) -> Any:
            point, left = minimise(model, state[1], *leg[1:])
            return (point, ahead(state[0], point, leg[0])), (point.x, left)

        each = reaches, gammas, jnp.broadcast_to(goal, gammas.shape), budgets
        if not risk.is_square or view.dtype != goal.dtype:
            state = tiles._replace(values=None), last, start
            (tiles, _, _), (points, left) = lax.scan(by_steps, state, each)
            return tiles._replace(values=values), points, left
        tiles = view.measured(tiles, start.z)
        model = view.quadratic(tiles, self.norms)
        gradient, totals = self.gradients(tiles, start.coef, jax.grad(risk.value)(start.z))
        here = Position(start.coef, self.profiled(tiles, gradient, totals))
        before = Position(last.coef, here.gradient + model.times(last.coef - start.coef))
        coefs, left = lax.scan(by_sweeps, (before, here), each)[1]
        levels = jax.vmap(lambda x: self.level_move(tiles, x - start.coef, totals))(coefs)
        return tiles, (coefs, start.intercept + levels), left


def _member(points: Point, i: Any) -> Point:
    return jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, i, 0, False), points)


def follow(
    problem: SparseProblem,
    stopping: tuple[jax.Array, jax.Array],
    legs: jax.Array,
    wanted: Any,
    ends: tuple[Point, Point],
    capacity: Capacity,
    batch: int,
) -> Stretch:
    """Answers for the first `wanted` of `legs`, `batch` at a time. Each leg is (gamma, reach)."""
    (tol, max_iter), risk, d = stopping, problem.risk, problem.n_columns
    is_sparse = isinstance(X := problem.columns.X, SparseMatrix)
    if is_sparse and X.values.size * batch > _LOOP_COST * d:
        problem = dataclasses.replace(problem, columns=ScannedColumns(**vars(problem.columns)))
    unformed = SparseTiles if is_sparse else FactoredTiles
    kind = Tiles if capacity.is_formed else unformed
    is_exact = risk.is_square and batch > 1 and kind is not FactoredTiles
    view = kind(problem, capacity.size, tol.dtype if is_exact else np.dtype("float32"))
    size, null_loss, turns = len(legs), risk.null_value(), jnp.arange(batch, dtype="int32")
    places = jnp.arange(size + 2 * batch)
    gammas = legs[jnp.minimum(places, wanted - 1), 0]
    legs = jnp.column_stack([gammas, legs[jnp.minimum(places, size - 1), 1] * (places <= wanted)])

    def allowance(gamma: jax.Array) -> jax.Array:
        steps = proximal.budget(problem.at(gamma), jnp.zeros_like(risk.y))
        return jnp.where(max_iter > 0, 3 * steps, 0).astype("int32")

    def assess(gamma: jax.Array, point: Point) -> tuple[Answer, jax.Array, jax.Array]:
        here, (coef, intercept, z) = problem.at(gamma).about(point.z), point
        bound = here.bound(-jax.grad(risk.value)(z), coef)
        objective, weights = here.objective(coef, z)
        values = objective, bound.value, relative_gap(objective, bound.value, null_loss)
        answer = Answer(coef, intercept, weights, bound.dual_coef, *values, max_iter)
        return answer, jnp.maximum(answer.gap, 1 - bound.kept), bound.forms

    def advance(state: _Ledger) -> _Ledger:
        trail, count = state.trail, state.done
        window = lax.dynamic_slice_in_dim(legs, count, 2 * batch)
        gammas, is_live = window[:batch, 0], count + turns < wanted
        tiles, is_growing, is_full = _grown(view, state.tiles, trail, capacity.share)
        # A set that has grown gets a new Hessian, unless a path has kept a costly one up to date.
        if not risk.is_square and (batch == 1 or kind is SparseTiles):
            tiles = tiles._replace(n_known=tiles.n_known * (tiles.n_known == tiles.n_tiles))
        # A round that fell short with all the columns that it needed is followed by a finer one.
        goal = _MARGIN * tol * jnp.where(state.error < 10 * tol, 0.1, 1).astype(tol.dtype)
        if batch == 1:
            rough = _ROUGH * (root(jnp.max(trail.promise)) - 1)
            goal = jnp.where(is_growing, jnp.fmax(rough, goal), goal)
        budgets = jax.vmap(allowance)(gammas)
        budgets = jnp.where(state.n_rounds > 0, budgets.at[0].set(state.budget), budgets)
        given = trail, window[: batch + 1], goal, budgets * (is_live & ~is_full)
        tiles, models, left = (restriction := _Restriction(view, tiles)).along(tiles, *given)
        # Predictions are made afresh, so that no rounding gathers in them along a path.
        points = restriction.points(tiles, *models)
        points = points._replace(coef=view.to_columns(tiles, points.coef.T).T[..., None])
        points = select(is_full, trail.start, points)  # Its slots may not hold all of the start.
        answers, errors, forms = jax.vmap(assess)(gammas, points)

        is_first = (turns == 0) & (state.n_rounds > 0)
        advancing = ~is_first | (errors < 0.9 * state.error) | (answers.objective < state.objective)
        # A small gap alone, on running out of sweeps, would leave the zeros in doubt.
        stands = is_live & ((errors <= tol) | ((answers.gap <= tol) & ~advancing)) & ~is_full
        n = jnp.sum(jnp.cumprod(stands, dtype="int32"), dtype="int32")
        n_rounds = jnp.minimum(1 + is_first * state.n_rounds, max_iter).astype(max_iter.dtype)
        stack = jax.tree.map(
            lambda whole, part: lax.dynamic_update_slice_in_dim(whole, part, count, 0),
            state.answers,
            answers._replace(n_iter=n_rounds),
        )
        i, is_done = jnp.minimum(n, batch - 1), n == batch
        last = select(n > 0, _member(points, jnp.maximum(n - 1, 0)), trail.last)
        start, promise = _member(points, i), forms[0]
        if batch > 1:
            start = select(is_done, ahead(_member(points, -2), last, window[batch, 1]), start)
            promise = jnp.max(forms, axis=0, where=(turns >= n)[:, None], initial=0)
            promise = jnp.maximum(promise, forms[-1] * (gammas[-1] / window[n + batch - 1, 0]))
            # What the first gamma lacks must not be crowded out by what later ones do.
            promise = jnp.where(~is_done & (forms[i] > 1), jnp.max(promise) * forms[i], promise)
        else:
            last = start
        can_go_on = advancing[i] & (left[i] > 0) & (n_rounds[i] < max_iter) & ~jnp.isnan(errors[i])
        return _Ledger(
            _Trail(last, start, problem.constraint._spread(promise, d)),
            tiles,
            stack,
            count + n,
            jnp.where(is_done, jnp.inf, errors[i]),
            answers.objective[i],
            left[i],
            n_rounds[i] * ~is_done,
            is_full,
            (count + n < wanted) & (is_done | can_go_on),
        )

    zero, none = jnp.zeros_like(tol), jnp.int32(0)
    blank = Answer.blank(problem, size + max(batch - 2, 0))
    trail = _trail(problem.at(legs[batch - 1, 0]), *ends)
    first = blank, none, zero + jnp.inf, zero, none, 0 * max_iter, none > 0, none == 0
    last = lax.while_loop(lambda x: x.goes_on, advance, _Ledger(trail, view.empty(), *first))
    return Stretch(last.answers, last.done, last.trail[:2], last.is_full)
