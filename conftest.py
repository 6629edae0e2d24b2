"""Settings shared by the tests and by the examples in docstrings."""

import os
from importlib.metadata import version

# The problems are tiny, so compiling is the whole cost: ask LLVM for less.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
if version("jaxlib").startswith("0.10."):
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"  # quicker; gone by 0.12
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import hypothesis
import jax
import pytest

jax.config.update("jax_enable_x64", True)

hypothesis.settings.register_profile(
    "quick", max_examples=25, deadline=None, derandomize=True, database=None
)
hypothesis.settings.load_profile("quick")


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_programs():
    """Each program maps many pages, and a process may only map so many."""
    yield
    jax.clear_caches()
