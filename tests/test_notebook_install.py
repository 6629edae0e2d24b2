"""Each notebook's first cell, run in an empty environment on a stand-in for the repository."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

import pytest

import ltk_jax

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
FIRST, BENCHMARKS = NOTEBOOKS[0], NOTEBOOKS[5]
# The stand-in builds itself, so that pip needs no index.
PROJECT = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
BACKEND = """
import zipfile

def build_wheel(folder, config_settings=None, metadata_directory=None):
    name, info = "ltk_jax-1-py3-none-any.whl", "ltk_jax-1.dist-info"
    with zipfile.ZipFile(f"{folder}/{name}", "w") as wheel:
        wheel.write("ltk_jax/__init__.py")
        wheel.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\\nName: ltk-jax\\nVersion: 1\\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\n")
        wheel.writestr(f"{info}/RECORD", "")
    return name
"""
needs_git = pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")


def first_cell(notebook):
    cells = json.loads(notebook.read_text(encoding="utf-8"))["cells"]
    return next("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")


def make_checkout(folder):
    (folder / "ltk_jax").mkdir(parents=True)
    (folder / "notebooks").mkdir()
    (folder / "ltk_jax" / "__init__.py").write_text("IS_WHOLE = True\n")
    (folder / "pyproject.toml").write_text(PROJECT)
    (folder / "backend.py").write_text(BACKEND)
    return folder


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """The paths of an environment with pip, in which matplotlib and pandas seem installed."""
    venv.create(base := tmp_path_factory.mktemp("environment"), with_pip=True)
    paths = sysconfig.get_paths("venv", {"base": str(base)})
    for name in ("matplotlib", "pandas"):
        (info := Path(paths["purelib"], f"{name}-1.dist-info")).mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
    return Path(paths["scripts"], "python"), Path(paths["purelib"])


@pytest.fixture
def run_cell(environment):
    """Runs a first cell in a folder, and checks that the package is then installed."""
    python, packages = environment
    variables = {x: value for x, value in os.environ.items() if x != "PYTHONPATH"}

    def run(notebook, folder, source="", before="", after=""):
        cell = first_cell(notebook).replace('SOURCE = ""', f"SOURCE = {source!r}")
        code = "\n".join([before, cell, "from ltk_jax import IS_WHOLE", after])
        options = {"cwd": folder, "env": variables | {"PIP_NO_INDEX": "1"}, "timeout": 300}
        done = subprocess.run([python, "-c", code], capture_output=True, text=True, **options)
        if done.returncode:
            raise RuntimeError(done.stderr)
        assert (packages / "ltk_jax" / "__init__.py").is_file()

    yield run
    for installed in packages.glob("ltk_jax*"):
        shutil.rmtree(installed)


def test_the_other_notebooks_share_their_first_cell():
    assert len({first_cell(notebook) for notebook in NOTEBOOKS if notebook != BENCHMARKS}) == 1


def test_nothing_is_installed_over_the_package(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("subprocess.run", lambda *command, **options: pytest.fail(str(command)))
    exec(first_cell(FIRST), {})


@pytest.mark.parametrize("notebook", [FIRST, BENCHMARKS], ids=lambda path: path.stem)
@pytest.mark.parametrize(
    ("present", "extras"),
    [
        ([], []),
        (["jax_cuda12_plugin"], ["cuda12"]),
        (["jax_cuda13_plugin", "nvidia-smi"], ["cuda13"]),
        (["libtpu"], ["tpu"]),
        (["nvidia-smi"], ["cuda12"]),
    ],
)
def test_the_extra_follows_the_runtime(notebook, present, extras, tmp_path, monkeypatch):
    commands = []

    def run(command, **options):
        commands.append(command)
        return subprocess.CompletedProcess(command, 0)

    with monkeypatch.context() as patch:
        patch.chdir(make_checkout(tmp_path))
        patch.setattr("subprocess.run", run)
        patch.setattr("sys.platform", "linux")
        patch.setitem(sys.modules, "ltk_jax", ltk_jax)  # The cell forgets it.
        for finder in ("shutil.which", "importlib.util.find_spec"):
            patch.setattr(finder, lambda name: name in present)
        exec(first_cell(notebook), {})
    (command,) = commands
    asked = re.search(r"\[(.*?)\]", " ".join(command[4:]))[1].split(",")
    assert asked == [*extras, "test" if notebook == BENCHMARKS else "plot"]
    project = tomllib.loads((FIRST.parents[1] / "pyproject.toml").read_text())["project"]
    for extra in extras:
        assert project["optional-dependencies"][extra][0].startswith(f"jax[{extra}]")


@pytest.mark.slow
@needs_git
@pytest.mark.parametrize("notebook", [FIRST, BENCHMARKS], ids=lambda path: path.stem)
def test_from_an_empty_folder_with_a_git_url(run_cell, tmp_path, notebook):
    repository = make_checkout(tmp_path / "repository")
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*author, "commit", "-m", "Start"]):
        subprocess.run(["git", *command], cwd=repository, check=True, capture_output=True)
    (empty := tmp_path / "content").mkdir()
    after = "assert Path(checkout, 'backend.py').is_file()" if notebook == BENCHMARKS else ""
    run_cell(notebook, empty, f"git+{repository.as_uri()}", after=after)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("notebook", "folder", "before"),
    [
        (FIRST, "..", ""),
        (BENCHMARKS, "..", "import ltk_jax"),  # The clone itself, taken for an empty package.
        (FIRST, ".", ""),
        (FIRST, "notebooks", ""),
    ],
)
def test_from_a_clone_nearby(run_cell, tmp_path, notebook, folder, before):
    run_cell(notebook, make_checkout(tmp_path / "my $HOME" / "ltk_jax") / folder, before=before)


@pytest.mark.slow
@pytest.mark.parametrize(("source", "message"), [("", "Set SOURCE"), ("absent", "ERROR.*absent")])
def test_a_missing_source_stops_the_notebook(run_cell, tmp_path, source, message):
    with pytest.raises(RuntimeError, match=f"RuntimeError: .*{message}"):
        run_cell(FIRST, tmp_path, source)
