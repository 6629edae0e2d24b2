"""Settings shared by the tests and by the examples in docstrings."""

import gc
import os
from importlib.metadata import version

# The problems are tiny, so compiling is the whole cost: ask LLVM for less.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
if version("jaxlib").startswith("0.10."):
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"  # quicker; gone by 0.12
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ["LTK_JAX_CACHE"] = "off"  # outside the tests themselves
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Workers share a GPU.

import hypothesis
import jax
import pytest
from matplotlib import pyplot

from ltk_jax._base import programs

jax.config.update("jax_enable_x64", True)
gc.set_threshold(50_000)  # Tracing makes many objects, and few cycles.
_KEPT = programs.MOST_EQUATIONS
programs.MOST_EQUATIONS *= 2

hypothesis.settings.register_profile(
    "quick", max_examples=25, deadline=None, derandomize=True, database=None
)
hypothesis.settings.load_profile("quick")


def pytest_configure(config):
    """Not in pyproject.toml, which would import the library before the flags above are set."""
    config.addinivalue_line("filterwarnings", "error::ltk_jax.ConvergenceWarning")


@pytest.fixture(autouse=True)
def _room_for_programs():
    """Programs are dropped between tests, and not in one that counts compilations."""
    programs.release_beyond(_KEPT)


@pytest.fixture(autouse=True)
def _own_cache(monkeypatch, tmp_path_factory):
    """Tests patch the library, so none may leave a program for another, or for the user."""
    monkeypatch.setenv("LTK_JAX_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    pyplot.close("all")


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_programs():
    """Each program maps many pages, and a process may only map so many."""
    yield
    programs.release_beyond(0)
    jax.clear_caches()
    gc.collect()
