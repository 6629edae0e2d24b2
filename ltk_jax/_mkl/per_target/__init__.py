"""Weights and gamma for each target: chosen among candidates, and then a certified ridge fit."""
