"""Sums, products and transforms of kernels, against scikit-learn and NumPy."""

import datetime
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.test_util import check_grads
from sklearn.gaussian_process import kernels as gp
from sklearn.metrics import pairwise

import ltk_jax as ltk
from ltk_jax.kernels import (
    ArcsinhWarp,
    Custom,
    ExpressionFamily,
    Family,
    Gaussian,
    Laplacian,
    Linear,
    Matern,
    MaternMixture,
    ModulatedRamps,
    MonotoneWarp,
    Periodic,
    Polynomial,
    Projected,
    Ramps,
    Standardized,
    make_bank,
)
from ltk_jax.kernels._measures import RowPairs
from ltk_jax.kernels._rows import Header
from ltk_jax.operators import make_feature_map, tiled

pytestmark = pytest.mark.filterwarnings("ignore:float64 input is being computed in float32")
rng = np.random.default_rng(0)
X, Z = rng.normal(size=(12, 3)), rng.normal(size=(5, 3))
FRAME, NEW = (pd.DataFrame(rows, columns=["a", "b", "c"]) for rows in (X, Z))
KNOTS, HEIGHTS = np.sort(rng.normal(size=(3, 5))), rng.uniform(0.5, 2, (3, 4))
MATRIX, SCALE = rng.normal(size=(3, 2)), np.array([0.5, 2, 1])
WEEK = datetime.timedelta(weeks=1)


def quadratic(x, z, alpha, length):
    return (1 + jnp.sum((x - z) ** 2) / (2 * alpha * length**2)) ** -alpha


def after(transform, gram):
    return lambda X, Z: gram(transform(X), transform(Z))


def on(columns, gram):
    return after(lambda rows: rows[:, columns], gram)


def warped(rows):
    levels = np.c_[np.zeros(3), HEIGHTS.cumsum(axis=1)]
    return np.column_stack([np.interp(*each) for each in zip(rows.T, KNOTS, levels, strict=True)])


def ramps(rows):
    ends = [(j, KNOTS[j, k : k + 2]) for j in range(3) for k in range(4)]
    return np.column_stack([np.interp(rows[:, j], at, [0, 1]) for j, at in ends])


def sine(column, period, omega):
    return on([column], gp.ExpSineSquared(omega**-0.5, period))


CASES = {
    "algebra": (
        2.0 * Gaussian(0.5) * Polynomial(2, 0.25) + Matern(0.5, 0.5) * 0.3 + Linear(),
        2 * gp.RBF(1) * gp.DotProduct(0.5) ** 2 + 0.3 * gp.Matern(2, nu=0.5) + gp.DotProduct(0),
    ),
    "length scales": (
        (Matern(1, 2.5) + Gaussian(0.5)).on(slice(None), SCALE),
        gp.Matern(1 / SCALE, nu=2.5) + gp.RBF(1 / SCALE),
    ),
    "mixture": (
        MaternMixture(0.5, 2, 0.3) + 0.5 * Linear(),
        2 * gp.Matern(2) + 0.3 * gp.Matern(2 / 3**0.5, nu=0.5) + 0.5 * gp.DotProduct(0),
    ),
    "periodic": (
        Periodic(1.3, 0.7).on([0, 2], scale=[3.0, 0.1]),
        lambda X, Z: sine(0, 1.3, 0.7)(X, Z) * sine(2, 1.3, 0.7)(X, Z),
    ),
    "custom": (
        Custom(quadratic, length=0.8, alpha=1.5).on([2, 1], 2.0).on([0, 2, 1], SCALE),
        after(lambda rows: rows[:, 1:] * [2, 4], gp.RationalQuadratic(0.8, 1.5)),
    ),
    "looped terms": (
        sum((j + 1) * Matern(1).on(j, SCALE[j]) for j in range(3)),
        lambda X, Z: sum((j + 1) * on([j], gp.Matern(1 / SCALE[j]))(X, Z) for j in range(3)),
    ),
    "arcsinh and components": (
        ArcsinhWarp(Projected(Matern(0.4), MATRIX, append=True), 0.2, SCALE),
        after(lambda x: np.arcsinh((x - 0.2) / SCALE) @ np.c_[np.eye(3), MATRIX], gp.Matern(2.5)),
    ),
    "warp and mixing": (
        MonotoneWarp(Projected(Gaussian(0.02), MATRIX), KNOTS, HEIGHTS),
        after(lambda rows: warped(rows) @ MATRIX, gp.RBF(5)),
    ),
    "modulated ramps": (
        ModulatedRamps(Linear(), KNOTS, HEIGHTS, periods=[2.0, 0.7]),
        lambda X, Z: sum(
            (ramps(X) * HEIGHTS.ravel())[:, None, j]
            * (ramps(Z) * HEIGHTS.ravel())[:, j]
            * np.cos(2 * np.pi * (X[:, None] - Z)[..., j // HEIGHTS.shape[1]] / period)
            for j in range(HEIGHTS.size)
            for period in (2, 0.7)
        ),
    ),
    "ramps": (
        Ramps(Linear(), KNOTS, HEIGHTS, 0.5) + Standardized(Linear(), SCALE, 2),
        after(
            lambda x: np.c_[(ramps(x) - 0.5) * HEIGHTS.ravel(), (x - SCALE) / 2],
            pairwise.linear_kernel,
        ),
    ),
}
EVERYTHING = sum(kernel for kernel, _ in CASES.values())


def everything(X, Z):
    return sum(gram(X, Z) for _, gram in CASES.values())


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_scikit_learn(name):
    ours, theirs = CASES[name]
    np.testing.assert_allclose(ours(X, Z), theirs(X, Z), rtol=1e-11, atol=1e-13)


def test_the_diagonal_rough_distances_and_float32_agree():
    expected = everything(X, X)
    np.testing.assert_allclose(EVERYTHING.diagonal(X), np.diag(expected), rtol=1e-11)
    np.testing.assert_allclose(EVERYTHING(X, exact_distances=False), expected, atol=1e-10)
    with jax.enable_x64(False):
        gram = EVERYTHING(X)
    assert gram.dtype == np.float32
    np.testing.assert_allclose(gram, expected, atol=1e-4)


@given(seed=st.integers(0, 2**31))
def test_any_numbers_give_a_symmetric_semidefinite_gram(seed):
    rng = np.random.default_rng(seed)
    kernel = EVERYTHING.resolve(X)
    values = [
        x.value * (1 if x.role == "constant" else rng.lognormal(size=x.value.shape))
        for x in kernel._numbers()
    ]
    gram = jax.tree.unflatten(jax.tree.structure(kernel), values)(rng.normal(size=X.shape))
    np.testing.assert_array_equal(gram, gram.T)
    assert np.linalg.eigvalsh(gram)[0] >= -1e-13 * np.trace(gram)


def test_numbers_are_named_in_the_order_of_the_leaves():
    kernel = EVERYTHING.resolve(X)
    numbers, leaves = kernel._numbers(), jax.tree.leaves_with_path(kernel)
    for number, (path, leaf) in zip(numbers, leaves, strict=True):
        assert number.value is leaf
        assert number.name in str(path[-1])
    roles = {number.name: number.role for number in numbers}
    assert {x for x in roles if roles[x] == "constant"} == {"center", "width", "knots", "periods"}
    assert {x for x in roles if roles[x] == "free"} == {"matrix"}


def test_the_gradient_in_every_number_matches_finite_differences():
    kernel, weights = EVERYTHING.resolve(X), np.random.default_rng(1).normal(size=(12, 12))
    direction = jax.tree.map(lambda x: np.random.default_rng(x.size).normal(size=x.shape), kernel)

    def score(t):
        return np.sum(weights * jax.tree.map(lambda x, d: x + t * d, kernel, direction)(X))

    slopes = jax.jit(jax.grad(lambda kernel: jnp.sum(weights * kernel(X))))(kernel)
    slope = sum(jax.tree.leaves(jax.tree.map(np.vdot, slopes, direction)))
    np.testing.assert_allclose(slope, (score(1e-6) - score(-1e-6)) / 2e-6, rtol=1e-6)


def test_numbers_can_be_batched_and_a_bad_one_fails_alone():
    def gram(value):
        return (value * Periodic(value).on("a"))(FRAME, NEW)

    good, bad = jax.vmap(gram)(jnp.array([1.5, -1.5]))
    np.testing.assert_allclose(good, 1.5 * sine(0, 1.5, 1)(X, Z))
    assert np.isnan(bad).all()


def test_new_numbers_compile_nothing(caplog):
    def gram(value):
        return (value * Periodic(value, value).on("a") + Gaussian(value).on("b", value))(FRAME)

    gram(1.0)
    with jax.log_compiles():
        gram(2), gram(np.float64(0.5))
    assert "Compiling" not in caplog.text


def test_a_kernel_can_itself_be_jitted_and_compared():
    ours, theirs = CASES["length scales"]
    np.testing.assert_allclose(jax.jit(ours)(X, Z), theirs(X, Z))
    assert pickle.loads(pickle.dumps(ours)) == ours != 2 * ours


def test_terms_share_one_product_and_views_share_one_loop():
    def products(kernel):
        program = jax.make_jaxpr(lambda rows: kernel(rows, exact_distances=False))(X)
        return str(program).count("dot_general")

    view = Matern(1) + 2 * Matern(2, 0.5)
    assert products(sum(view.on([j % 3, 0], j + 1.0) for j in range(9))) == 1


def test_only_the_columns_that_are_read_matter():
    kernel, expected = Gaussian(0.5).on(["c", "a"]), gp.RBF(1)(X[:, [0, 2]], Z[:, [0, 2]])
    np.testing.assert_allclose(kernel(FRAME.assign(b="text"), NEW.assign(b=None)), expected)
    resolved = kernel.resolve(FRAME)
    np.testing.assert_allclose(resolved(X * [1, np.nan, 1], Z), expected)
    np.testing.assert_allclose(resolved(FRAME[["b", "c", "a"]], NEW[["b", "c", "a"]]), expected)


@pytest.mark.parametrize(
    ("convert", "period"),
    [
        (pd.DataFrame, pd.Timedelta("1min")),
        (lambda x: pd.DataFrame(x).apply(lambda t: t.dt.tz_localize("UTC")), WEEK / 10080),
        (pl.DataFrame, np.timedelta64(60, "s")),
    ],
)
def test_dates_take_a_duration_and_keep_their_digits_in_float32(convert, period):
    seconds = np.array([0, 7, 31, 100, 245])
    table = convert({"t": np.datetime64("2024-05-01", "ms") + seconds.astype("m8[s]")})
    with jax.enable_x64(False):
        gram = (Periodic(period) * Gaussian(0.5)).on("t", scale=0.01)(table)
    expected = (gp.ExpSineSquared(1, 60) * gp.RBF(100))(seconds[:, None])
    np.testing.assert_allclose(gram, expected, atol=1e-6)


def test_an_expression_prints_by_the_names_of_columns():
    kernel = (2 * Matern(1) + Linear()).on([0, 2], [0.5, 3]) * ArcsinhWarp(Periodic(WEEK)).on(1)
    assert str(kernel.resolve(FRAME)) == (
        "(2 * matern(omega=1, nu=1.5) + linear).on(a: 0.5, c: 3)"
        " * arcsinh_warp(periodic(period=7 days, omega=1)).on(b)"
    )


def test_the_terms_of_an_expression_add_up_to_it():
    kernel = 3 * ArcsinhWarp(MaternMixture(2, 3) + Linear().on(0)).on([2, 1]) + Linear() * Linear()
    terms = kernel._terms()
    assert len(terms) == 4
    np.testing.assert_allclose(sum(term(X, Z) for term in terms), kernel(X, Z))


VIEWS = {"one": ["a"], "two": ["b", "c"], "all": slice(None)}
BY_VIEW = {
    "all": [Matern(0.5) * Gaussian(0.5).on("c"), Linear()],
    "one": Periodic(1.3, [0.5, 2]).on("a"),
    "two": [Custom(quadratic, alpha=1.5, length=0.8), Gaussian([0.5, 2])],
}
IN_ORDER = [
    sine(0, 1.3, 0.5),
    sine(0, 1.3, 2),
    *(on([1, 2], gram) for gram in (gp.RationalQuadratic(0.8, 1.5), gp.RBF(1), gp.RBF(0.5))),
    lambda X, Z: gp.Matern(2)(X, Z) * on([2], gp.RBF(1))(X, Z),
    pairwise.linear_kernel,
]


def test_each_view_has_its_own_kernels_in_every_form():
    options = {"views": VIEWS, "center": True, "normalize": "trace"}
    bank, centring = make_bank(FRAME, BY_VIEW, **options), np.eye(12) - 1 / 12
    grams = np.array([centring @ gram(X, X) @ centring for gram in IN_ORDER])
    new = np.array([(gram(Z, X) - gram(X, X).mean(axis=0)) @ centring for gram in IN_ORDER])
    traces = np.einsum("jii->j", grams)[:, None, None]
    grams, new, weights = grams / traces, new / traces, np.array([0, 1.0, 2, 0, 3, 4, 0])
    assert bank.names[1:3] == (
        "one: periodic(period=1.3, omega=2).on(a)",
        "two: quadratic(alpha=1.5, length=0.8)",
    )
    np.testing.assert_allclose(bank.grams(), grams, atol=1e-12)

    @jax.jit
    def read(kernels, others):
        return kernels.combine(jnp.asarray(weights)).matrix, others.apply(X)

    combined, images = read(tiled(bank), tiled(bank, NEW))
    np.testing.assert_allclose(combined, np.tensordot(weights, grams, 1), atol=1e-12)
    np.testing.assert_allclose(images, new @ X, atol=1e-12)
    feature_map = make_feature_map(FRAME, BY_VIEW, 12, **options)
    parts = feature_map.predict_per_kernel(feature_map.kernels(FRAME).features @ X, NEW)
    np.testing.assert_allclose(parts, new @ X, atol=1e-4)


@pytest.mark.parametrize("center", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_bank_of_expressions_has_derivatives(center):
    def entry(t):
        kernels = {"x0": Periodic(t) * Gaussian(0.1), "x1": Gaussian(t)}
        rows = X[:, :2] + t * X[:, 1:]
        bank = make_bank(rows, kernels, views="columns", relative=True, center=center)
        return bank.grams()[:, 0, 1].sum()

    both = jax.jit(jax.value_and_grad(entry))
    expected = (both(2 + 1e-6)[0] - both(2 - 1e-6)[0]) / 2e-6
    np.testing.assert_allclose(both(2.0)[1], expected, rtol=1e-6)


def test_a_custom_kernel_sees_no_padding():
    kernel = Custom(lambda x, z: jnp.mean(x * z))
    bank = make_bank(X, kernel, views=[[0, 1], [2, 1], [0, 1, 2]], normalize="trace")
    grams = np.array([X[:, view] @ X[:, view].T / len(view) for view in bank.views])
    np.testing.assert_allclose(bank._statistics.diagonal, np.einsum("jii->ji", grams))


def test_relative_rates_hold_inside_an_expression():
    bank = make_bank(X, Gaussian(1) * Laplacian(2) + Periodic(1.3).on(0), relative=True)
    squared, manhattan = (
        pairwise.pairwise_distances(X, metric=metric) for metric in ("sqeuclidean", "cityblock")
    )
    decay = np.exp(-squared / squared.mean() - 2 * manhattan / manhattan.mean())
    np.testing.assert_allclose(bank.grams()[0], decay + sine(0, 1.3, 1)(X, X))


def test_fourier_features_approach_an_expression():
    first, second = (
        Periodic(1.3).on(0, 5.0) + MaternMixture(1, 0.3, 0.2),
        Laplacian(0.2) + Gaussian(2),
    )
    kernel = 0.3 * first * ArcsinhWarp(second, 1, 0.5).on([1, 2], [2, 0.5])
    features = make_feature_map(X, kernel, 40000, method="fourier").kernels(X).features[0]
    np.testing.assert_allclose(features.T @ features, kernel(X), atol=5 / 40000**0.5)


def test_a_family_searches_the_named_numbers_of_an_expression():
    t = np.random.default_rng(1).uniform(0, 12, 40)
    table = pd.DataFrame({"noise": t[::-1], "t": t})
    family = ExpressionFamily.of(Periodic(1, omega=0.5).on("t"), period=(2, 4))

    def by_hand(omega, x, z):
        return jnp.exp(-(jnp.sin(jnp.pi * (x[1] - z[1]) / omega[0]) ** 2))

    ours, theirs = (
        ltk.search_kernel(each, table, np.sin(2 * np.pi * t / 3))
        for each in (family, Family(by_hand, 2, 4))
    )
    np.testing.assert_allclose(ours.value, theirs.value, rtol=1e-9)
    np.testing.assert_allclose(family.at(ours.params).kernel.period, theirs.params[0], rtol=1e-6)


@pytest.mark.slow
def test_a_continuous_fit_finds_the_period_of_dates():
    days = np.random.default_rng(1).uniform(0, 40, 50)
    table = pd.DataFrame({"day": pd.Timestamp("2024-01-01") + pd.to_timedelta(days, "D")})
    family = ExpressionFamily.of(Periodic(WEEK, 0.5).on("day"), period=(WEEK * 0.8, WEEK * 1.5))
    y = np.sin(2 * np.pi * days / 7)
    fit = ltk.fit_continuous(family, table[:40], y[:40], 1e-3)
    np.testing.assert_allclose(fit.params[0], WEEK.total_seconds(), rtol=0.01)
    np.testing.assert_allclose(fit.predict(table[40:]), y[40:], atol=0.02)


def test_expressions_are_saved(tmp_path):
    family = ExpressionFamily.of(Periodic(WEEK), omega=(1, 2))
    bank = make_bank(FRAME, BY_VIEW, views=VIEWS)
    ltk.save([EVERYTHING, EVERYTHING.resolve(FRAME), bank, family], file := tmp_path / "k.ltk")
    plain, resolved, loaded, other = ltk.load(file, {"quadratic": quadratic})
    assert (plain, resolved) == (EVERYTHING, EVERYTHING.resolve(FRAME))
    assert str(other.at([1.5])) == "periodic(period=7 days, omega=1.5)"
    np.testing.assert_array_equal(loaded.grams(NEW), bank.grams(NEW))


DATES = pd.DataFrame({"day": pd.date_range("2024-01-01", periods=3)})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Gaussian([1, 2]) + Linear(), "list of rates"),
        (lambda: Linear() * Polynomial([1, 2]).on(0), "list of rates"),
        (lambda: 2 * Gaussian([1, 2]), "list of rates"),
        (lambda: Gaussian([1, 2])(X), "list of rates"),
        (lambda: Linear() + 1, "takes kernels"),
        (lambda: np.ones(2) * Linear(), "one number"),
        (lambda: (-1 * Linear())(X), "variance must be finite and at least 0"),
        (lambda: Linear().on("d")(FRAME), "0 columns of that name"),
        (lambda: Linear().on("a")(X), "no column names"),
        (lambda: Linear().on([0, 1], [1, 2, 3])(X), r"scale must be .* shape \(2,\)"),
        (lambda: Linear().on("a")(FRAME, NEW.iloc[:, ::-1]), "same order"),
        (lambda: Linear().on("a")(FRAME.assign(a="text")), "Column 'a'"),
        (lambda: Periodic(0)(X), "period must be above 0"),
        (lambda: Periodic(7)(DATES), "must be a duration"),
        (lambda: Periodic(WEEK)(FRAME), "must be a number"),
        (lambda: Periodic(WEEK)(DATES.shift()), "NaN"),
        (lambda: Custom("rbf"), "f must be a function"),
        (lambda: Custom(jnp.multiply)(X), "one number for two rows"),
        (lambda: Custom(quadratic, alpha=1, length=0)(X), "length must be above 0"),
        (lambda: ArcsinhWarp(X)(X), "takes a kernel first"),
        (lambda: ArcsinhWarp(Linear(), width=0)(X), "width must be above 0"),
        (lambda: Ramps(Linear(), KNOTS[:, ::-1])(X), "must not fall"),
        (lambda: Ramps(Linear(), KNOTS[0])(X), "knots must have a row"),
        (lambda: Projected(Linear(), MATRIX.T)(X), "matrix must have shape"),
        (lambda: make_bank(X, {"a": Linear()}), "an entry for each of the views"),
        (lambda: make_bank(X, Gaussian(1).on(0), relative=True), "measures its own"),
        (lambda: make_feature_map(X, CASES["custom"][0], 4, method="fourier"), "Custom has no"),
        (lambda: ExpressionFamily.of(Gaussian(1), period=(1, 2)), r"some of \['omega'\]"),
        (lambda: ExpressionFamily.of(Periodic(WEEK), period=(1, 2)), "durations or numbers"),
    ],
)
def test_bad_input_is_explained(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("nu", [0.5, 1.5, 2.5])
def test_a_rough_gram_of_rows_with_themselves_has_the_derivatives_of_finite_differences(nu):
    rng = np.random.default_rng(0)
    rows, pulls = rng.normal(size=(5, 3))[[0, 1, 2, 3, 4, 0]], rng.normal(size=(6, 6))

    def total(scale):
        kernel = (Matern(0.7, nu) + Linear().on([1, 2])).on(range(3), scale)
        kernel = kernel._cast(float)._resolve(Header(3))
        return (pulls * kernel._gram(RowPairs(rows, rows, roughly=True))).sum()

    check_grads(jax.jit(total), (np.array([0.5, 1.0, 2.0]),), order=2)
