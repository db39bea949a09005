"""The files in a run's directory, and its single-writer lock."""

import atexit
import shutil
import sqlite3
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from feint.core.errors import FeintError

DATABASE_NAME = "run.sqlite"
LOCK_NAME = "run.lock"
BUSY_TIMEOUT_SECONDS = 600
"""How long a connection waits for a database lock. A commit waits for every read that is in progress."""


@contextmanager
def connect_database(path: Path) -> Iterator[sqlite3.Connection]:
    """Open a run's database, and convert SQLite's errors into `FeintError`."""
    try:
        with closing(sqlite3.connect(path, timeout=BUSY_TIMEOUT_SECONDS)) as connection:
            yield connection
    except sqlite3.DatabaseError as error:
        raise FeintError(f"cannot use {path}: {error}; check the file and the free disk space") from error


@contextmanager
def lock_run_directory(directory: Path) -> Iterator[tuple[sqlite3.Connection, Callable[[], None]]]:
    """Create `directory` if necessary and become its only writer.

    Yields:
        The database connection, and a function that schedules the removal of what this call created.
    """
    if directory.is_file():
        raise FeintError(f"out is {directory}, which is a file; name a new directory")
    created_paths = [
        path for path in (directory / LOCK_NAME, directory, *directory.parents) if not path.exists()
    ]
    directory.mkdir(parents=True, exist_ok=True)
    if not (directory / DATABASE_NAME).exists() and has_unrelated_files(directory):
        raise FeintError(f"{directory} holds other files and no run; name a new or empty directory")
    try:
        lock = FileLock(directory / LOCK_NAME).acquire(timeout=0)
    except Timeout:
        raise FeintError(f"another process is writing the run in {directory}; wait for it to end") from None
    is_new = not (directory / DATABASE_NAME).exists()
    with (
        ExitStack() as after_unlock,
        lock,
        ExitStack() as after_close,
        connect_database(directory / DATABASE_NAME) as connection,
    ):

        def discard_new_run() -> None:
            if is_new:
                after_close.callback(_remove_paths, [directory / DATABASE_NAME])
                after_unlock.callback(_remove_paths, created_paths)

        # With a rollback journal every commit is in the database file itself, and no shared memory is needed,
        # which network file systems lack. Setting the mode also checkpoints an existing write-ahead log.
        connection.execute("PRAGMA journal_mode = DELETE")
        yield connection, discard_new_run


def create_temporary_directory() -> Path:
    """Create a directory that lasts until exit, because a large run's records read their arrays from it."""
    directory = tempfile.mkdtemp(prefix="feint-")
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return Path(directory)


def has_unrelated_files(directory: Path) -> bool:
    """Whether `directory` contains anything but hidden files, the database and the lock."""
    return any(not path.name.startswith((".", DATABASE_NAME, LOCK_NAME)) for path in directory.iterdir())


def _remove_paths(paths: list[Path]) -> None:
    """Remove the files and the empty directories among `paths`."""
    for path in paths:
        with suppress(OSError):
            (path.rmdir if path.is_dir() else path.unlink)()
