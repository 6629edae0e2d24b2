"""Learn where to look, and at what width, to tell scikit-learn's handwritten digits apart.

Run it with `python -m ltk_jax.demo`. It needs no network.
"""

import time

import jax
import numpy as np

import ltk_jax as ltk

__all__ = ["main"]

_RATES = [0.03, 0.1, 0.3, 1, 3, 10]
_GAMMA = 0.01


def _regions() -> dict[str, np.ndarray]:
    """The pixels of the nine overlapping 4 x 4 windows of an 8 x 8 image."""
    pixels = np.arange(64).reshape(8, 8)
    return {
        f"{vertical} {horizontal}": pixels[2 * i : 2 * i + 4, 2 * j : 2 * j + 4].ravel()
        for i, vertical in enumerate(["top", "middle", "bottom"])
        for j, horizontal in enumerate(["left", "centre", "right"])
    }


def main() -> None:
    """Fit all ten digits with one set of kernel weights, and print what was learned."""
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split

    X, digits = load_digits(return_X_y=True)
    X_train, X_test, train_digits, test_digits = train_test_split(
        X, digits, train_size=600, stratify=digits, random_state=0
    )
    y = np.eye(10)[train_digits]
    regions = _regions()
    bank = ltk.kernels.make_bank(
        X_train, ltk.kernels.Gaussian(_RATES), views=regions, relative=True
    )
    grams, test_grams, names = bank.grams(), bank.grams(X_test), bank.names
    print(
        f"Digits: {len(X_train)} training and {len(X_test)} test images; {len(names)} Gaussian "
        f"kernels ({len(regions)} regions x {len(_RATES)} widths).",
        flush=True,
    )

    start = time.perf_counter()
    learned = jax.block_until_ready(ltk.fit_mkl(grams, y, _GAMMA))
    seconds = time.perf_counter() - start
    average = ltk.fit_kernel(grams.mean(axis=0), y, _GAMMA)

    weights = np.asarray(learned.weights)
    kept = np.argsort(-weights)[: np.count_nonzero(weights)]
    print(f"\nKernels kept: {len(kept)} of {len(names)}")
    for j in kept:
        print(f"  {weights[j]:.3f}  {names[j]}")
    print(
        f"\nDuality gap: {float(learned.gap):.1e} after {int(learned.n_iter)} iterations "
        f"({seconds:.1f} s, compilation included)\n"
    )
    for label, scores in [
        ("learned combination", learned.predict(test_grams)),
        ("plain average", average.predict(test_grams.mean(axis=0))),
    ]:
        print(f"Test accuracy, {label}: {np.mean(np.argmax(scores, axis=1) == test_digits):.1%}")


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    main()
