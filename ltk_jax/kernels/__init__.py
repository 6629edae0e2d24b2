"""Gram functions, and a builder that turns a table into a named bank of kernels."""

from ltk_jax.kernels._bank import Bank, make_bank
from ltk_jax.kernels._grams import gaussian, laplacian, linear, matern, polynomial
from ltk_jax.kernels._kinds import Gaussian, Laplacian, Linear, Matern, Polynomial

__all__ = [
    "Bank",
    "Gaussian",
    "Laplacian",
    "Linear",
    "Matern",
    "Polynomial",
    "gaussian",
    "laplacian",
    "linear",
    "make_bank",
    "matern",
    "polynomial",
]
