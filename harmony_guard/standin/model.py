"""Where the stand-in is kept, and making it when it is not there."""

import hashlib
import os
import shutil
from pathlib import Path

from filelock import FileLock
from rich.console import Console

_RECIPE = 1
"""Raise this with any change to what is saved, so that older copies are not used."""
_CHECKSUMS = "SHA256SUMS"


def ensure_model() -> Path:
    """The stand-in's checkpoint folder. The first call trains it, with a progress bar.

    Raises:
        OSError: the cache cannot be written.
    """
    folder = _cache() / f"standin-{_RECIPE}"
    if not _is_intact(folder):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not _is_intact(folder):
                _build(folder)
    return folder


def ensure_gguf() -> Path:
    """The same model as one file for llama.cpp. Raises OSError."""
    from harmony_guard.standin.gguf_file import save_gguf

    folder = ensure_model()
    digest = hashlib.sha256((folder / _CHECKSUMS).read_bytes()).hexdigest()[:8]
    path = folder.with_name(f"{folder.name}-{digest}.gguf")
    with FileLock(folder.with_suffix(".lock")):
        if not path.exists():
            save_gguf(folder, draft := path.with_suffix(".partial"))
            draft.rename(path)
    return path


def _cache() -> Path:
    if chosen := os.environ.get("HARMONY_GUARD_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "harmony-guard")


def _build(folder: Path) -> None:
    from harmony_guard.standin.tokenizer import save_tokenizer
    from harmony_guard.standin.training import save_model

    draft = folder.with_suffix(".partial")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir()
    save_model(draft)
    with Console(stderr=True).status("Building its tokenizer"):
        save_tokenizer(draft)
    (draft / _CHECKSUMS).write_bytes(_checksums(draft))
    shutil.rmtree(folder, ignore_errors=True)
    draft.rename(folder)


def _is_intact(folder: Path) -> bool:
    try:
        return (folder / _CHECKSUMS).read_bytes() == _checksums(folder)
    except OSError:
        return False


def _checksums(folder: Path) -> bytes:
    lines = []
    for path in sorted(folder.glob("[!.]*.*")):
        with path.open("rb") as file:
            lines.append(f"{hashlib.file_digest(file, 'sha256').hexdigest()}  {path.name}\n")
    return "".join(lines).encode()
