"""Write output files atomically, and never over a file that feint did not write.

Each output directory has a manifest with the digests of the files that feint wrote there. A file that
another program created or modified has no digest in it.
"""

import hashlib
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO
from uuid import uuid4

from feint.core.errors import FeintError
from feint.core.run_directory import DATABASE_NAME

MANIFEST_NAME = ".feint-outputs"
REPORT_NAME = "report.html"
EXAMPLES_DIRECTORY_NAME = "adversarial"
REPORT_TITLE_PATTERN = re.compile(r" · ((Classifier|Agent) (report|sweep)|Comparison)</title>")
EXAMPLE_LABELS_PATTERN = re.compile(r"file,label\n\d{5,}\b.*\.(png|npy)")
PREFIX_LENGTH = 2000
"""The number of characters at the start of a file in which those patterns are sought."""

type ContentWriter = Callable[[BinaryIO], object]
"""Writes one file's content to a binary stream."""


def write_file(path: str | os.PathLike[str], write_content: ContentWriter) -> Path:
    """Write one file as `write_files` does, and return its path."""
    return write_files({Path(path): write_content})[0]


def write_files(writers: Mapping[Path, ContentWriter]) -> list[Path]:
    """Write each file to a temporary path, and rename them once all are complete and permitted.

    Args:
        writers: The content of each path. Missing parent directories are created. Symbolic links are
            followed, and a device or pipe is written directly.

    Returns:
        The paths, with `~` expanded.

    Raises:
        FeintError: If a path holds content that feint did not write, or cannot be written.
    """
    paths = [path.expanduser() for path in writers]
    temporary_paths: dict[Path, Path] = {}
    try:
        for path, write_content in zip(paths, writers.values(), strict=True):
            with _translate_os_errors(path):
                if path.is_char_device() or path.is_fifo():
                    with path.open("wb") as stream:
                        write_content(stream)
                    continue
                target = _resolve_target(path)
                temporary_path = temporary_paths.setdefault(target, target.with_name(f".{uuid4().hex}.tmp"))
                _write_temporary_file(temporary_path, target, write_content)
        _replace_targets(temporary_paths)
    except BaseException:
        for temporary_path in temporary_paths.values():
            with suppress(OSError):
                temporary_path.unlink()
        raise
    return paths


def _resolve_target(path: Path) -> Path:
    target = path.resolve()
    if target.name == DATABASE_NAME:
        raise FeintError(f"{DATABASE_NAME} is the name of a stored run's own file; choose another")
    if target.is_dir():
        raise FeintError(f"cannot write {path}, which is a directory; give a file name")
    return target


def _write_temporary_file(temporary_path: Path, target: Path, write_content: ContentWriter) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with temporary_path.open("wb") as stream:
        write_content(stream)


def _replace_targets(temporary_paths: Mapping[Path, Path]) -> None:
    """Check every target, then update the manifests, and only then rename, so a kill can be retried."""
    known_digests: dict[Path, set[str]] = {}
    new_digests: dict[Path, set[str]] = defaultdict(set)
    for target, temporary_path in temporary_paths.items():
        with _translate_os_errors(target):
            directory, digest = target.parent, _compute_digest(temporary_path)
            if directory not in known_digests:
                known_digests[directory] = _read_manifest(directory)
            if target.exists() and target.stat().st_size:
                old_digest = _compute_digest(target)
                if old_digest != digest and old_digest not in known_digests[directory]:
                    raise FeintError(
                        f"{target} exists, and feint did not write it or it was modified since; "
                        "choose another path, or delete the file"
                    )
                if old_digest != digest:  # A power failure must not lose both the old and the new content.
                    with temporary_path.open("r+b") as stream:
                        os.fsync(stream.fileno())
            if target.exists():
                shutil.copymode(target, temporary_path)
            new_digests[directory].add(digest)
    for directory, digests in new_digests.items():
        _extend_manifest(directory, known_digests[directory], digests)
    for target, temporary_path in temporary_paths.items():
        with _translate_os_errors(target):
            temporary_path.replace(target)


def _read_manifest(directory: Path) -> set[str]:
    """Return the digests of feint's files in `directory`."""
    if not (manifest := directory / MANIFEST_NAME).exists():
        return {_compute_digest(path) for path in _find_unlisted_outputs(directory)}
    with suppress(PermissionError):
        return set(manifest.read_text(encoding="ascii", errors="replace").split())
    return set()


def _find_unlisted_outputs(directory: Path) -> list[Path]:
    """Recognize reports and a run's adversarial examples by content, as a copied run may lack manifests."""
    paths = [path for path in directory.glob("*.html") if REPORT_TITLE_PATTERN.search(_read_prefix(path))]
    is_examples_directory = (
        directory.name == EXAMPLES_DIRECTORY_NAME and (directory.parent / DATABASE_NAME).exists()
    )
    if is_examples_directory and EXAMPLE_LABELS_PATTERN.match(_read_prefix(directory / "labels.csv")):
        paths += filter(Path.is_file, directory.iterdir())
    return paths


def _read_prefix(path: Path) -> str:
    with suppress(OSError), path.open(encoding="utf-8-sig", errors="replace") as stream:
        return stream.read(PREFIX_LENGTH)
    return ""


def _extend_manifest(directory: Path, known_digests: set[str], new_digests: set[str]) -> None:
    """Append the digests. If another user owns the manifest, the files are written but not replaceable."""
    with _translate_os_errors(manifest := directory / MANIFEST_NAME), suppress(PermissionError):
        missing_digests = new_digests - known_digests if manifest.exists() else new_digests | known_digests
        # Appending keeps the lines of concurrent writers. The leading newline terminates a partial line.
        with manifest.open("a", encoding="ascii") as stream:
            stream.write("".join(f"\n{digest}" for digest in sorted(missing_digests)))


def _compute_digest(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


@contextmanager
def _translate_os_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FeintError(f"cannot write {path} ({error.strerror or error}); choose another path") from error
