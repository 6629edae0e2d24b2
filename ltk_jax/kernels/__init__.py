"""Kernels and their algebra, named banks of them on a table, and families of them to search."""

from ltk_jax.kernels._algebra import Product, Scaled, Sum
from ltk_jax.kernels._bank import Bank, make_bank
from ltk_jax.kernels._custom import Custom
from ltk_jax.kernels._families import (
    ExpressionFamily,
    Family,
    FiniteFamily,
    GaussianFamily,
    LaplacianFamily,
)
from ltk_jax.kernels._grams import gaussian, laplacian, linear, matern, polynomial
from ltk_jax.kernels._kernel import Kernel
from ltk_jax.kernels._kinds import Gaussian, Laplacian, Linear, Matern, Periodic, Polynomial, White
from ltk_jax.kernels._mixture import MaternMixture
from ltk_jax.kernels._precomputed import Precomputed
from ltk_jax.kernels._transforms import (
    ArcsinhWarp,
    ModulatedRamps,
    MonotoneWarp,
    OnColumns,
    Projected,
    Ramps,
    Standardized,
)

__all__ = [
    "ArcsinhWarp",
    "Bank",
    "Custom",
    "ExpressionFamily",
    "Family",
    "FiniteFamily",
    "Gaussian",
    "GaussianFamily",
    "Kernel",
    "Laplacian",
    "LaplacianFamily",
    "Linear",
    "Matern",
    "MaternMixture",
    "ModulatedRamps",
    "MonotoneWarp",
    "OnColumns",
    "Periodic",
    "Polynomial",
    "Precomputed",
    "Product",
    "Projected",
    "Ramps",
    "Scaled",
    "Standardized",
    "Sum",
    "White",
    "gaussian",
    "laplacian",
    "linear",
    "make_bank",
    "matern",
    "polynomial",
]
