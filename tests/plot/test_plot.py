"""Each plot draws the fit's own numbers, and names as they are written."""

import functools
import io

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from matplotlib.figure import Figure
from sklearn.pipeline import make_pipeline

import ltk_jax as ltk
from ltk_jax import plot
from ltk_jax.estimators import (
    ContinuousKernelRegressor,
    MKLRegressor,
    MultiTaskClassifier,
    MultiTaskRegressor,
    StructuredSparseRegressor,
)

pytestmark = pytest.mark.lengthy

matplotlib.use("agg")
NAMES = ["cost_$_per_$", "_hidden", r"50% \alpha"]
rng = np.random.default_rng(5)
TABLE = pd.DataFrame(rng.normal(size=(40, 3)), columns=NAMES)
X, TASK = TABLE.to_numpy(), np.arange(40) % 4
Y = np.sin(2 * X[:, 0]) + X[:, 1] + 0.5 * X[:, 2]


@pytest.fixture(scope="module")
def mkl():
    return MKLRegressor(views="columns", kernels=ltk.kernels.Gaussian([0.1, 1])).fit(TABLE, Y)


def drawn(ax):
    """The figure as SVG, in which plain text stays whole and mathematics is split into glyphs."""
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        ax.figure.savefig(svg := io.StringIO(), format="svg")
    return svg.getvalue()


def shows(ax, names):
    svg = drawn(ax)
    return all(f">{name}</text>" in svg for name in names)


def test_weights_by_name(mkl):
    ax = Figure().subplots()
    assert plot.weights(mkl, ax=ax) is ax
    assert not pyplot.get_fignums()
    assert [bar.get_width() for bar in ax.patches] == list(mkl.named_weights_.values())
    assert [label.get_text() for label in ax.get_yticklabels()] == list(mkl.named_weights_)
    assert shows(ax, mkl.named_weights_)
    assert len(plot.weights(mkl.result_, list("abcdef"), top=1).patches) == 1


def test_weights_as_an_image(mkl):
    ax = plot.weight_image(mkl)
    assert np.array_equal(ax.images[0].get_array().filled(0), mkl.weights_.reshape(3, 2))
    assert shows(ax, [*NAMES, "gaussian(omega=0.1)"])
    summed = plot.weight_image(mkl.result_, (1, 3)).images[0].get_array()
    np.testing.assert_allclose(summed[0], list(mkl.view_weights_.values()))


def test_a_path_and_its_cross_validation():
    alphas = [1, 1000, 30]
    found = ltk.tuning.path(StructuredSparseRegressor(), alphas, TABLE, Y)
    ax = plot.path(found)
    assert shows(ax, NAMES)
    named = dict(zip([text.get_text() for text in ax.get_legend().texts], ax.lines, strict=True))
    assert named["_hidden"].get_xdata().tolist() == [1, 30, 1000]
    assert named["_hidden"].get_ydata().tolist() == [found.fits[j].weights_[1] for j in (0, 2, 1)]
    assert not plot.path(ltk.tuning.path(StructuredSparseRegressor(), [1e6], TABLE, Y)).lines

    search = ltk.tuning.cross_validate(StructuredSparseRegressor(), alphas, TABLE, Y)
    curve, choice = plot.cross_validation(search).lines
    np.testing.assert_allclose(curve.get_ydata(), search.errors.mean(axis=0)[[0, 2, 1]])
    assert choice.get_xdata()[0] == search.best_gamma


@pytest.mark.parametrize("squared", [False, True])
def test_the_lassos_coefficients_touch_their_band(squared):
    model = StructuredSparseRegressor(5.0, squared=squared).fit(TABLE, Y)
    ax = plot.coefficients(model)
    np.testing.assert_allclose(ax.patches[0].get_data().values, abs(model.coef_), atol=1e-3)
    assert np.array_equal(ax.lines[-1].get_ydata(), model.coef_[model.coef_ != 0])
    assert shows(ax, NAMES)


def test_convergence_of_any_fit():
    fit = functools.partial(ltk.fit_mkl, np.einsum("ij,kj->jik", X, X), Y, 0.1)
    ax = plot.convergence(fit, label="_$a_$")
    steps, gaps = ax.lines[0].get_data()
    assert steps.tolist() == list(range(int(fit().n_iter) + 1))
    assert gaps[0] > 1e-3 > 1e-6 >= gaps[-1]
    assert shows(ax, ["_$a_$"])


@pytest.mark.slow
@pytest.mark.parametrize("blocks", [None, [NAMES[0], "rest", "rest"]])
def test_the_kept_kernels_sit_on_the_landscapes_peaks(blocks):
    model = ContinuousKernelRegressor(0.1, blocks=blocks).fit(TABLE, Y)
    ranks = np.arange(len(model.result_.weights))
    found = ltk.tuning.Path(np.ones(1), (model,))
    assert plot.path(found, ranks).get_legend().texts[0].get_text() == "0"
    ax = plot.landscape(model)
    markers = ax.collections[-1].get_offsets()
    if blocks is None:
        assert 0.999 < ax.lines[0].get_ydata().max() < 1.001
        np.testing.assert_allclose(markers, np.insert(model.params_, 1, 1, axis=1), atol=1e-3)
    else:
        assert 0.95 < ax.collections[0].zmax < 1.001
        assert np.array_equal(markers, model.params_)
        assert shows(ax, [NAMES[0], "rest"])
    gaps = plot.convergence(model).lines[0].get_ydata()
    assert len(gaps) == model.n_iter_ + 1
    with pytest.raises(ValueError, match="parameters must be one or two of"):
        plot.landscape(model, [2])


def test_the_spectrum_and_the_relatedness_of_tasks():
    table = TABLE.assign(task=np.array(["$a_$", "b", "c", "d"])[TASK])
    model = MultiTaskRegressor(task_column="task").fit(table, X[:, 0] * (-1) ** TASK)
    heights = [bar.get_height() for bar in plot.spectrum(model).patches]
    np.testing.assert_allclose(heights, np.linalg.eigvalsh(model.feature_kernel_)[::-1], atol=1e-9)
    ax = plot.relatedness(model)
    np.testing.assert_allclose(
        ax.images[0].get_array(), np.kron([[1, -1], [-1, 1]], np.ones((2, 2)))
    )
    assert shows(ax, model.tasks_)

    classifier = MultiTaskClassifier(task_column="task", loss="square")
    classifier.fit(table, np.array(NAMES)[X.argmax(axis=1)])
    assert shows(plot.spectrum(classifier), NAMES)
    assert plot.relatedness(classifier).images[0].get_array().shape == (4, 4)


def test_misuse_is_explained(mkl):
    for call, message in [
        (lambda: plot.weights(MKLRegressor()), "Call fit first"),
        (lambda: plot.weights(make_pipeline(mkl)), r"pipeline\[-1\]"),
        (lambda: plot.weights(mkl, ["a"]), "names has 1 entries, but there are 6"),
        (lambda: plot.weight_image(mkl, (2, 2)), "divides the 6 weights"),
        (lambda: plot.landscape(mkl), "needs a continuous fit, not a MKLRegressor"),
        (lambda: plot.coefficients(mkl), "needs a sparse fit"),
        (lambda: plot.spectrum(mkl), "shares features"),
        (lambda: plot.relatedness(mkl), "multi-task"),
        (lambda: plot.convergence(mkl), "a function that takes max_iter"),
        (lambda: plot.path(mkl), "what tuning.path returns"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert not pyplot.get_fignums()


def test_importances_effects_and_calibration():
    random = np.random.default_rng(0)
    table = pd.DataFrame({"$_$": random.normal(size=300), "town": random.choice(["_a", "b"], 300)})
    y = 2 * table["$_$"] + 3 * (table["town"] == "b")
    model = ltk.estimators.StructuredSparseRegressor(1e-3).fit(table, y)
    bars = ltk.plot.importances(model).patches
    assert [bar.get_width() for bar in bars] == sorted(model.feature_importances_)[::-1]
    curve = ltk.plot.effect(model, table, "$_$")
    assert np.polyfit(*curve.lines[0].get_data(), 1)[0] == pytest.approx(2, abs=1e-3)
    curve.figure.canvas.draw()
    low, high = ltk.plot.effect(model, table, 1).patches
    assert high.get_height() - low.get_height() == pytest.approx(3, abs=1e-3)
    with pytest.raises(ValueError, match="column must be one of"):
        ltk.plot.effect(model, table, "city")
    for position in (np.int64(0), -2):
        assert ltk.plot.effect(model, table, position).get_xlabel() == "$_$"
    with pytest.raises(ValueError, match="target must be a position below 1"):
        ltk.plot.effect(model, table, 0, target=1)

    labels = np.where(y + random.logistic(size=300) > 1, "yes", "no")
    model = ltk.estimators.StructuredSparseClassifier(0.1).fit(table, labels)
    given, found = ltk.plot.calibration(model, table, labels, n_bins=4).lines[-1].get_data()
    np.testing.assert_allclose(found, given, atol=0.08)
    assert ltk.plot.effect(model, table, 0).get_ylabel() == "mean probability of yes"
