"""Gram functions, named banks of kernels on a table, and families of kernels to search."""

from ltk_jax.kernels._bank import Bank, make_bank
from ltk_jax.kernels._families import Family, FiniteFamily, GaussianFamily, LaplacianFamily
from ltk_jax.kernels._grams import gaussian, laplacian, linear, matern, polynomial
from ltk_jax.kernels._kinds import Gaussian, Laplacian, Linear, Matern, Polynomial

__all__ = [
    "Bank",
    "Family",
    "FiniteFamily",
    "Gaussian",
    "GaussianFamily",
    "Laplacian",
    "LaplacianFamily",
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
