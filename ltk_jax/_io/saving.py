"""Results and fitted estimators in one file that runs no code when opened.

docs/saving.md has the format: a zip of manifest.json and NumPy arrays.
"""

import json
import numbers
import os
import re
import uuid
import zipfile
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from tokenize import TokenError
from typing import Any
from zipfile import BadZipFile

import numpy as np

from ltk_jax._base.inputs import warn
from ltk_jax._io import sizes
from ltk_jax._io.decoding import Decoder, UnknownName
from ltk_jax._io.encoding import Encoder, library_version
from ltk_jax._io.version_1 import Version1Decoder

_FORMAT = "ltk_jax"
_VERSION = 2
_DECODERS = {1: Version1Decoder, 2: Decoder}
_MANIFEST = "manifest.json"
# By default a file may claim this many bytes, and so many for each of its own.
_FREE_BYTES, _GROWTH = 32 * 10**6, 10
# What reading raises for bytes that are not what was written.
_NONSENSE = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)
_DAMAGE = (*_NONSENSE, BadZipFile, EOFError, OSError, RuntimeError, TokenError, zlib.error)


def save(model: Any, path: str | os.PathLike[str]) -> None:
    """Write a result or a fitted estimator, or a list or dict of them, to one file.

    The file appears whole or not at all: if writing fails, what was at `path` is still there.
    Your own functions and classes are stored by name only, and `load` asks for them.

    Raises:
        TypeError: If the model holds something that cannot be stored whole.

    >>> import tempfile
    >>> import ltk_jax as ltk
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     ltk.save({"loss": ltk.losses.Huber(2.0)}, f"{folder}/model.ltk")
    ...     ltk.load(f"{folder}/model.ltk")
    {'loss': Huber(delta=2.0)}
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"save takes the model and then a path, not a {type(path).__name__}.")
    encoder, target = Encoder(), Path(path).expanduser().resolve()
    content = encoder.encode(model, "model")
    manifest = {
        "format": _FORMAT,
        "version": _VERSION,
        "n_arrays": len(encoder.arrays),
        "needs": sorted(encoder.needs),
        "libraries": _library_versions(encoder.needs.values()),
    }
    temporary = target.with_name(f".{uuid.uuid4().hex}.tmp")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot save {path}: the folder {target.parent} does not exist.")
    try:
        with open(temporary, "xb") as file:
            with zipfile.ZipFile(file, "w") as archive:
                archive.writestr(_MANIFEST, json.dumps(manifest | {"content": content}))
                for number, array in enumerate(encoder.arrays):
                    with archive.open(f"arrays/{number}.npy", "w", force_zip64=True) as member:
                        np.save(member, array, allow_pickle=False)
            file.flush()
            os.fsync(file.fileno())
        if target.is_file():
            temporary.chmod(target.stat().st_mode)
        os.replace(temporary, target)
    finally:
        temporary.unlink(missing_ok=True)


def load(
    path: str | os.PathLike[str],
    needs: Iterable[Any] | Mapping[str, Any] = (),
    *,
    max_bytes: float | None = None,
) -> Any:
    """Read what `save` wrote. Nothing is unpickled, and no code of the file's choosing is run.

    Args:
        path: The file.
        needs: The functions and classes of your own, or of other libraries, that the model holds: a
            list of them, or a dict by the names under which they were saved.
        max_bytes: The most memory that the file's content may claim. By default 32 MB, plus ten
            times the file's size.

    Raises:
        ValueError: If the file is damaged, is from a later release, needs what was not given, or
            claims more than `max_bytes`.
    """
    listed: Iterable[Any] = needs
    given = needs if isinstance(needs, Mapping) else {item.__name__: item for item in listed}
    if max_bytes is None:
        max_bytes = _FREE_BYTES + _GROWTH * Path(path).expanduser().stat().st_size
    if not isinstance(max_bytes, numbers.Real) or not float(max_bytes) > 0:
        raise ValueError(f"max_bytes must be None or a positive number, not {max_bytes!r}.")
    try:
        return _load(path, given, max_bytes)
    except sizes.TooLarge:
        raise ValueError(
            f"{path} claims more memory than the limit of {max_bytes:,.0f} bytes. If you trust "
            "the file, raise max_bytes."
        ) from None


def _load(path: str | os.PathLike[str], given: Mapping[str, Any], max_bytes: float) -> Any:
    with open(Path(path).expanduser(), "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                held = os.fstat(file.fileno()).st_size
                unpacked = sum(sizes.of_member(member, held) for member in archive.infolist())
                sizes.Allowance(max_bytes).spend(unpacked)
                manifest = json.loads(archive.read(_MANIFEST))
                if not (objection := _objection(manifest, given)):
                    arrays = _arrays(archive, manifest)
        except _DAMAGE as error:
            raise ValueError(
                f"{path} is truncated or damaged, or was not written by ltk_jax.save "
                f"({type(error).__name__}: {error})."
            ) from error
    if objection:
        raise ValueError(f"{path} {objection}")
    installed = _library_versions(given.values())
    for library, version in manifest.get("libraries", {}).items():
        if installed.get(library, version) != version:
            warn(
                f"{path} was saved with {library} {version}, but {installed[library]} is here, "
                f"which may behave differently. Fit the model again, or install {version}."
            )
    try:
        decoder = _DECODERS[manifest["version"]](arrays, given, sizes.Allowance(max_bytes))
        return decoder.decode(manifest["content"])
    except UnknownName as error:
        raise ValueError(
            f"{path} is intact, but holds {error}, which is unknown here. It was written by a "
            "later release: upgrade ltk_jax, or the library that the name belongs to."
        ) from None
    except _NONSENSE as error:
        raise ValueError(
            f"{path} is intact, but its content could not be rebuilt ({type(error).__name__}: "
            f"{error}). Check that what you pass in needs is what was saved."
        ) from error


def _library_versions(needs: Iterable[Any]) -> dict[str, str]:
    """Of the libraries that classes come from, but for scikit-learn, which checks its own."""
    found = (library_version(code) for code in needs if isinstance(code, type))
    return {name: str(version) for name, version in found if version and name != "sklearn"}


def _objection(manifest: dict[str, Any], given: Mapping[str, Any]) -> str:
    """Why a whole file cannot be loaded, if it cannot."""
    if manifest["format"] != _FORMAT:
        return "was not written by ltk_jax.save."
    if manifest["version"] > _VERSION:
        return (
            f"is in version {manifest['version']} of the format, and this ltk_jax reads up to "
            f"version {_VERSION}. Upgrade ltk_jax."
        )
    if missing := [name for name in manifest["needs"] if name not in given]:
        example = ", ".join(f"{name!r}: ..." for name in missing)
        return (
            f"needs {', '.join(missing)}: a file holds no code, so define or import what is "
            f"missing and pass it, as in load(path, needs={{{example}}})."
        )
    return ""


def _arrays(archive: zipfile.ZipFile, manifest: dict[str, Any]) -> dict[int, np.ndarray]:
    if name := archive.testzip():
        raise BadZipFile(f"the checksum of {name} is wrong")
    found = {}
    # Version 1 did not record the count.
    listed = sum(re.fullmatch(r"arrays/\d+\.npy", name) is not None for name in archive.namelist())
    for number in range(manifest.get("n_arrays", listed)):
        with archive.open(info := archive.getinfo(f"arrays/{number}.npy")) as member:
            sizes.check_header(member, info.file_size)
            found[number] = np.load(member, allow_pickle=False)
    return found
