"""Numerical methods that know nothing of learning. Private: nothing here is a stable name."""

__all__: list[str] = []
