"""Main effects and interactions on scikit-learn's diabetes data, with and without a hierarchy."""

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_diabetes
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures, StandardScaler

import ltk_jax as ltk
from benchmarks import harness, sparse_trials

SHARES, FOLDS = np.geomspace(0.5, 0.005, 12), 5  # gamma, as a share of `max_gamma`
EDGES = ltk.constraints.anova_edges(10)
MODELS = {
    "DAG": (ltk.constraints.DAG(EDGES), 55),
    "Lasso": (ltk.constraints.Orthant(), 55),
    "Lasso, main effects": (ltk.constraints.Orthant(), 10),
}


@jax.jit
def tuned_fit(X, y, constraint):
    """The fit at the gamma that cross-validation picks, and whether every fit converged."""
    largest = ltk.max_gamma(X, y, constraint, fit_intercept=True)
    held_out = jnp.arange(len(y)) % FOLDS == jnp.arange(FOLDS + 1)[:, None]  # The last holds none.

    def fit(share, unseen):
        gamma = share * largest * (1 - jnp.mean(unseen, dtype=X.dtype))
        result = ltk.fit_sparse(X, y, gamma, constraint, sample_weight=~unseen, fit_intercept=True)
        return result, jnp.sum(unseen * (y - result.predict(X)) ** 2)

    results, errors = jax.vmap(jax.vmap(fit, (None, 0)), (0, None))(SHARES, held_out)
    best = jnp.argmin(jnp.sum(errors, axis=1))
    return jax.tree.map(lambda leaf: leaf[best, -1], results), jnp.all(results.converged)


def one_split(seed: int) -> dict[str, dict]:
    """Each model's test error and coefficients, on a random 70/30 split."""
    X, X_test, y, y_test = train_test_split(
        *load_diabetes(return_X_y=True), test_size=0.3, random_state=seed
    )
    pairs = PolynomialFeatures(interaction_only=True, include_bias=False)
    terms = make_pipeline(StandardScaler(), pairs, StandardScaler())
    X, X_test, found = terms.fit_transform(X), terms.transform(X_test), {}
    for name, (constraint, width) in MODELS.items():
        result, converged = tuned_fit(X[:, :width], y, constraint)
        coef = np.pad(result.coef, (0, 55 - width))
        orphans = EDGES[(coef[EDGES[:, 0]] == 0) & (coef[EDGES[:, 1]] != 0), 1]
        found[name] = {
            "rmse": np.sqrt(np.mean((y_test - result.predict(X_test[:, :width])) ** 2)),
            "main_effects": np.count_nonzero(coef[:10]),
            "interactions": np.count_nonzero(coef[10:]),
            "interactions_without_a_main_effect": len(set(orphans)),
            "converged": converged,
            "coef": coef,
        }
    return found


def draw(splits: list[dict]) -> Figure:
    """The first split's models: main effects on the diagonal, and interactions below it."""
    figure, names = Figure(figsize=(8, 3.7), layout="constrained"), load_diabetes().feature_names
    panels = figure.subplots(1, 2)
    for panel, model in zip(panels, MODELS, strict=False):
        coef, table = splits[0][model]["coef"], np.zeros((10, 10))
        table[np.diag_indices(10)], table.T[np.triu_indices(10, 1)] = coef[:10], coef[10:]
        image = panel.imshow(np.ma.masked_equal(table, 0), cmap="coolwarm", vmin=-15, vmax=15)
        panel.set_xticks(range(10), names, fontsize=8)
        panel.set_yticks(range(10), names, fontsize=8)
        panel.set_title(model, fontsize=11)
    figure.colorbar(image, ax=panels, extend="both", label="coefficient (blank: exactly zero)")
    return figure


def main() -> None:
    options = sparse_trials.parse_options("sparse_anova", __doc__, ["diabetes"], 20)
    splits, summary = [one_split(seed) for seed in range(options.trials)], {}
    for name in MODELS:
        keys = [key for key in splits[0][name] if key != "coef"]
        row = summary[name] = {k: float(np.mean([s[name][k] for s in splits])) for k in keys}
        excess = np.array([split[name]["rmse"] - split["DAG"]["rmse"] for split in splits])
        row["rmse_above_dag_standard_error"] = float(excess.std() / len(excess) ** 0.5)
        row["splits_better_than_dag"] = int(np.sum(excess < 0))
        print(name, *(f"{key} {value:.4g}" for key, value in row.items()), sep="\n  ")
    draw(splits).savefig(options.figures / "anova-diabetes.png", dpi=90)
    harness.write(
        options.output / "anova-diabetes.json", {"splits": len(splits), "models": summary}
    )


if __name__ == "__main__":
    main()
