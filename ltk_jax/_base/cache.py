"""The folder in which compiled programs wait for the next process.

Loading a program runs it, so only files that no one else could have written are read. Each begins
with a digest of its name and content. Files arrive by renaming, so many processes need no lock.
"""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

import platformdirs

MOST_BYTES = 512 * 2**20
_SUFFIX = ".program"
_DIGEST_BYTES = 32


def location() -> Path | None:
    """Where programs are kept, or None if the user has switched that off."""
    chosen = os.environ.get("LTK_JAX_CACHE")
    if chosen and chosen.lower() in ("off", "0"):
        return None
    return Path(os.path.expanduser(chosen or platformdirs.user_cache_dir("ltk_jax")), "programs")


def _check_private(status: os.stat_result) -> None:
    # Windows has no such bits, and guards the user's own folders by other means.
    if hasattr(os, "getuid") and (status.st_uid != os.getuid() or status.st_mode & 0o077):
        raise PermissionError("Others have access to the cache.")


def _digest(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()


def read(folder: Path, name: str) -> bytes:
    """What `write` stored under `name`. Raises OSError if it is missing, damaged or foreign."""
    _check_private(folder.stat())
    with open(path := folder / (name + _SUFFIX), "rb") as file:
        _check_private(os.fstat(file.fileno()))
        digest, content = file.read(_DIGEST_BYTES), file.read()
    if digest != _digest(name, content):
        raise OSError(f"{path} is damaged.")
    with contextlib.suppress(OSError):  # A folder that is read-only still serves.
        os.utime(path)
    return content


def write(folder: Path, name: str, content: bytes) -> None:
    """Store `content`, and delete the files that were used longest ago until the rest fit."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    _check_private(folder.stat())
    try:
        # With the suffix, a file that a killed process leaves is deleted in its turn.
        with tempfile.NamedTemporaryFile(dir=folder, suffix=_SUFFIX, delete=False) as file:
            file.write(_digest(name, content) + content)
        os.replace(file.name, folder / (name + _SUFFIX))
    finally:
        _trim(folder)


def _trim(folder: Path) -> None:
    files, total = [], 0
    for entry in os.scandir(folder):
        with contextlib.suppress(FileNotFoundError):  # Another process deleted it.
            if entry.name.endswith(_SUFFIX):
                files.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
    for _, size, path in sorted(files, reverse=True):
        if (total := total + size) > MOST_BYTES:
            Path(path).unlink(missing_ok=True)
