"""Importing the package stays light."""

import subprocess
import sys


def test_heavy_packages_wait_until_they_are_used():
    script = """
import sys, jax, ltk_jax as ltk
print(sorted({"sklearn", "matplotlib", "optax", "pooch", "pandas", "tqdm"} & set(sys.modules)))
print(ltk.estimators.MKLRegressor(), "matplotlib" in sys.modules, jax.config.jax_enable_x64)
sys.modules["matplotlib"] = None
ltk.plot
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.stdout.splitlines() == ["[]", "MKLRegressor() False False"]
    assert "ltk_jax.plot needs matplotlib" in run.stderr
