"""A later process loads the programs that an earlier one compiled, and nothing else."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache

import ltk_jax as ltk
from ltk_jax._base import cache, programs, stored_programs
from ltk_jax._base.compiling import compiled

posix = pytest.mark.skipif(not hasattr(os, "getuid"), reason="Only POSIX has these permissions.")
PACKAGE = Path(ltk.__file__).parent
POINTS = np.random.default_rng(0).normal(size=(7, 2))
GRAM = np.exp(-((POINTS[:, None] - POINTS) ** 2).sum(axis=2))

SCRIPT = """
import json, sys, jax, numpy as np, pandas as pd, ltk_jax as ltk
events, settings = [], dict(jax.config.values)
jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **k: events.append(event))
rng, name = np.random.default_rng(int(sys.argv[1])), sys.argv[2]
X = pd.DataFrame(rng.normal(size=(int(sys.argv[3]), 2)), columns=[name, "other"])
y = np.sin(X[name]) + 0.1 * rng.normal(size=len(X))
X.iloc[0, 0] = 0.123456789
{job}
assert all(jax.config.values[name] == value for name, value in settings.items())
compiled = sum("backend_compile" in event for event in events)
print(json.dumps([compiled, np.asarray(result).tolist()]))
"""
RIDGE = """
gram = np.exp(-((X.to_numpy()[:, None] - X.to_numpy()) ** 2).sum(axis=2))
result = ltk.fit_kernel(gram, y, 1.0).coef
assert np.allclose(result, np.linalg.solve(gram + np.eye(len(y)), y), atol=1e-4)
"""
DEFAULT = """
model = ltk.estimators.MKLRegressor(progress=False).fit(X, y)
assert name in str(model.kernel_)
result = model.predict_interval(X)
"""


def search_path(first):
    return os.pathsep.join([str(first), *sys.path])


def start(job, folder, seed=0, name="secret_column", rows=40, **settings):
    """As a user would, with none of the tests' flags."""
    hidden = ("XLA_FLAGS", "JAX_COMPILATION_CACHE_DIR")
    environment = {key: value for key, value in os.environ.items() if key not in hidden}
    environment |= {"LTK_JAX_CACHE": str(folder), "PYTHONPATH": search_path(PACKAGE.parent)}
    command = [sys.executable, "-P", "-c", SCRIPT.format(job=job), str(seed), name, str(rows)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, env=environment | settings)


def report(process):
    output = process.communicate(timeout=300)[0]
    assert process.returncode == 0
    return json.loads(output)


def files(folder):
    return sorted(Path(folder).glob("programs/*"))


def test_processes_share_programs_until_the_code_changes(tmp_path):
    together = [start(RIDGE, tmp_path, seed) for seed in range(2)]
    assert max(report(process)[0] for process in together) == len(files(tmp_path)) == 1
    assert report(start(RIDGE, tmp_path, seed=2))[0] == 0
    copy = shutil.copytree(PACKAGE, tmp_path / "newer" / "ltk_jax")
    with open(copy / "losses.py", "a") as file:
        file.write("# Another release.\n")
    assert report(start(RIDGE, tmp_path, PYTHONPATH=search_path(copy.parent)))[0] == 1


@pytest.mark.slow
def test_an_estimator_compiles_nothing_again_and_leaves_no_data(tmp_path):
    (cold, first), (warm, second) = (report(start(DEFAULT, tmp_path)) for _ in range(2))
    assert (cold > 0, warm) == (True, 0)
    np.testing.assert_allclose(first, second, rtol=1e-6)
    assert report(start(DEFAULT, tmp_path, seed=1, rows=43))[0] == 0
    stored = b"".join(file.read_bytes() for file in files(tmp_path))
    assert b"secret_column" not in stored
    assert np.float64(0.123456789).tobytes() not in stored


@pytest.mark.slow
def test_what_came_from_jaxs_own_cache_is_not_stored(tmp_path):
    theirs = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "jax")}
    theirs["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    report(start(RIDGE, "off", **theirs)), report(start(RIDGE, tmp_path, **theirs))
    assert report(start(RIDGE, tmp_path))[0] == 1


@pytest.mark.slow
def test_a_loaded_program_runs_where_jit_would(tmp_path):
    job = """
gram, rows, (first, second) = ltk.kernels.Gaussian(1.0), X.to_numpy("f"), jax.devices()
found = [gram(rows), gram(jax.device_put(rows, second)), gram(jax.device_put(rows, first))]
with jax.default_device(second):
    found.append(gram(rows))
result = [[x.device.id, x.committed] for x in found]
"""
    two = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    plain, cold, warm = (report(start(job, x, **two)) for x in ("off", tmp_path, tmp_path))
    assert [place[0] for place in plain[1]] == [0, 1, 0, 1]
    assert (cold[1], warm) == (plain[1], [0, plain[1]])


@pytest.fixture
def compilations(monkeypatch):
    """Runs a call as a new process would, and counts the programs that it had to compile."""
    given = jax.config.jax_compilation_cache_dir
    jax.config.update("jax_compilation_cache_dir", None)
    compilation_cache.reset_cache()
    count, compile = [], programs.Programs._compile
    monkeypatch.setattr(programs.Programs, "_compile", lambda *x: count.append(1) or compile(*x))

    def run(call=lambda: np.testing.assert_allclose(ltk.kernels.Gaussian(1.0)(POINTS), GRAM, 1e-5)):
        for each in programs._everyones:
            each._release()
        count.clear()
        call()
        return len(count)

    yield run
    jax.config.update("jax_compilation_cache_dir", given)
    compilation_cache.reset_cache()


@pytest.mark.filterwarnings("ignore:float64 input")
def test_a_setting_a_shape_or_a_kind_gets_its_own_program(compilations):
    assert [compilations(), compilations()] == [1, 0]
    with jax.enable_x64(False):
        assert [compilations(), compilations()] == [1, 0]
    assert compilations(lambda: ltk.kernels.Gaussian(2.0)(POINTS)) == 0
    assert compilations(lambda: ltk.kernels.Gaussian(1.0)(POINTS[:3])) == 1
    assert compilations(lambda: ltk.kernels.Laplacian(1.0)(POINTS)) == 1


@pytest.mark.parametrize("fault", ["cut", "flipped", "another's"])
def test_a_damaged_file_is_replaced(compilations, fault):
    compilations(lambda: ltk.kernels.Laplacian(1.0)(POINTS))
    (other,) = files(os.environ["LTK_JAX_CACHE"])
    compilations()
    (file,) = set(files(os.environ["LTK_JAX_CACHE"])) - {other}
    content = file.read_bytes()
    flipped = content[:-500] + bytes([content[-500] ^ 1]) + content[-499:]
    file.write_bytes({"cut": content[:-9], "flipped": flipped}.get(fault) or other.read_bytes())
    assert [compilations(), compilations()] == [1, 0]


@posix
def test_nothing_is_read_that_others_could_have_written(compilations):
    compilations()
    (file,) = files(os.environ["LTK_JAX_CACHE"])
    assert (file.stat().st_mode & 0o777, file.parent.stat().st_mode & 0o777) == (0o600, 0o700)
    file.chmod(0o666)
    assert [compilations(), compilations()] == [1, 0]
    file.parent.chmod(0o777)
    assert [compilations(), compilations()] == [1, 1]


def test_a_folder_that_cannot_be_made_or_is_off_changes_no_result(
    compilations, monkeypatch, tmp_path
):
    monkeypatch.chdir(tmp_path)
    Path("file").touch()
    monkeypatch.setenv("LTK_JAX_CACHE", "file")
    assert [compilations(), compilations()] == [1, 1]
    monkeypatch.setenv("LTK_JAX_CACHE", "off")
    compilations()
    assert os.listdir() == ["file"]


def scaled_product(x, z):
    return FACTOR * x @ z


FACTOR = 1


def test_the_users_code_is_never_stored(compilations, monkeypatch):
    for factor in (1, 2):
        monkeypatch.setitem(globals(), "FACTOR", factor)
        jax.clear_caches()
        gram = ltk.kernels.Custom(scaled_product)
        compilations(
            lambda g=gram, f=factor: np.testing.assert_allclose(g(POINTS), f * POINTS @ POINTS.T)
        )
    assert not files(os.environ["LTK_JAX_CACHE"])


def test_names_in_a_result_come_from_its_caller(compilations):
    def echo():
        named = {"secret_view": np.ones(2)}
        assert list(compiled()(jax.lax.stop_gradient)(named)) == ["secret_view"]

    assert [compilations(echo), compilations(echo)] == [1, 0]
    (file,) = files(os.environ["LTK_JAX_CACHE"])
    assert b"secret_view" not in file.read_bytes()


def test_a_loaded_programs_result_makes_the_caller_trace_nothing_again(compilations):
    traces = []
    theirs = jax.jit(traces.append)
    for expected in (1, 0, 0):
        assert compilations(lambda: theirs(ltk.kernels.Gaussian(1.0)(POINTS))) == expected
    assert len(traces) == 1


def test_code_that_changes_under_a_process_stores_nothing(compilations, monkeypatch):
    monkeypatch.setattr(stored_programs, "_IMPORT_TIME", 0)
    assert [compilations(), compilations()] == [1, 1]


def test_the_files_used_longest_ago_go_first(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 3500)
    folder = tmp_path / "programs"
    for age, name in enumerate("abc"):
        cache.write(folder, name, bytes(1000))
        os.utime(folder / f"{name}.program", (age, age))
    (folder / "notes.txt").write_bytes(bytes(9000))
    cache.read(folder, "a")
    cache.write(folder, "d", bytes(1000))
    assert [file.stem for file in files(tmp_path)] == ["a", "c", "d", "notes"]
