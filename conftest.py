"""Settings shared by the tests and by the examples in docstrings."""

import os
from importlib.metadata import version

# The problems are tiny, so compiling is the whole cost: ask LLVM for less, and use the quicker
# code generator in the releases that still have it.
_FLAGS = "--xla_backend_optimization_level=0"
if version("jaxlib").startswith("0.10."):
    _FLAGS += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_FLAGS", _FLAGS)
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
