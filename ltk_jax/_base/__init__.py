"""Pytrees, compiling, arrays and input: what everything else stands on."""
