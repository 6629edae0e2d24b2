"""From a user's table to numbers, and back to its names. Nothing here uses JAX."""
