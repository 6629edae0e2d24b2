"""Mixtures over a family of kernels: the search, its certificate, and the fit."""
