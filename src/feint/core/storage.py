"""A stored run: JSON entries and their arrays in one SQLite file, with no pickles."""

import io
import json
import math
import os
import sqlite3
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache, partial
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.lib import format as npy_format

from feint.core.arrays import Array
from feint.core.errors import FeintError
from feint.core.run_directory import DATABASE_NAME, connect_database, has_unrelated_files, lock_run_directory

FORMAT_VERSION = 3
"""Formats 1 and 2 are subsets of it, and open unchanged."""
METADATA_KEYS = ("run", "plan", "traffic", "weights", "opening", "white-box", "evaluation mode")
"""The keys of entries that are not results."""
MAX_LOADED_ARRAY_BYTES = 128 * 2**20
"""The total size of arrays that a loaded run keeps in memory. The rest are read on use."""
SYNC_TIME_FRACTION = 0.05
"""The fraction of a writer's elapsed time that commits may spend waiting for the disk."""
SYNC_BURST_SECONDS = 0.25
"""The time that commits may spend waiting for the disk in addition to that fraction."""
RESUME_NOTE_PREFIX = "Finished work is stored. To resume, "
"""Begins the resume instructions that a writer attaches to an exception."""

PathLike = str | os.PathLike[str]


class Store:
    """Entries by key. Each `put` is one transaction, so a kill leaves an entry whole or absent."""

    def __init__(self, connection: sqlite3.Connection, directory: PathLike | None) -> None:
        self._connection = connection
        self.directory = None if directory is None else Path(directory).expanduser().absolute()
        self.is_cli_resumable: bool | None = None
        """Whether `feint resume` needs nothing but the directory, or None if unknown."""
        self.has_new_results = False
        self._loaded_bytes = 0
        self._next_sync_time = -math.inf

    @property
    def has_results(self) -> bool:
        return bool(
            self._connection.execute(f"SELECT 1 FROM entries WHERE key NOT IN {METADATA_KEYS}").fetchone()
        )

    @property
    def is_discardable(self) -> bool:
        """Whether the store has no results, and no query count that `max_queries` needs."""
        has_limit_count = (self.get("plan") or {}).get("max_queries") and (self.get("traffic") or {}).get(
            "queries"
        )
        return not (self.has_results or has_limit_count)

    @property
    def kind(self) -> str:
        return self["run"]["kind"]

    @property
    def identity(self) -> dict[str, Any]:
        """The settings and digests that must match for the run to be resumed."""
        return self["run"]["identity"]

    def put(self, key: str, fields: Mapping[str, Any], arrays: Mapping[str, Array] | None = None) -> None:
        """Write an entry in one transaction, replacing any earlier one and its arrays.

        Args:
            key: The entry's key, such as `record/3`.
            fields: JSON-serializable values.
            arrays: NumPy arrays by name, without object dtypes.
        """
        with self._begin_transaction() as transaction:
            transaction.execute("INSERT OR REPLACE INTO entries VALUES (?, ?)", (key, json.dumps(fields)))
            transaction.execute("DELETE FROM arrays WHERE key = ?", (key,))
            for name, array in (arrays or {}).items():
                npy = io.BytesIO()
                np.save(npy, array, allow_pickle=False)
                transaction.execute("INSERT INTO arrays VALUES (?, ?, ?)", (key, name, npy.getbuffer()))
        self.has_new_results |= key not in METADATA_KEYS

    def remove(self, key: str) -> None:
        """Delete an entry and its arrays."""
        with self._begin_transaction() as transaction:
            transaction.execute("DELETE FROM entries WHERE key = ?", (key,))
            transaction.execute("DELETE FROM arrays WHERE key = ?", (key,))

    def get(self, key: str) -> dict[str, Any] | None:
        """Return the fields of an entry, or None if there is none."""
        row = self._connection.execute("SELECT fields FROM entries WHERE key = ?", (key,)).fetchone()
        return None if row is None else self._decode_fields(key, row[0])

    def __getitem__(self, key: str) -> dict[str, Any]:
        if (fields := self.get(key)) is None:
            raise FeintError(
                f"{Path(self.directory or '', DATABASE_NAME)} has no entry {key!r}; "
                "repeat the call or command that wrote the run, or restore the file from a backup"
            )
        return fields

    def list_entries(self, prefix: str) -> list[dict[str, Any]]:
        """Return the fields of every entry whose key begins with `prefix`."""
        rows = self._connection.execute("SELECT key, fields FROM entries WHERE key GLOB ?", (f"{prefix}*",))
        return [self._decode_fields(key, text) for key, text in rows.fetchall()]

    def get_array(self, key: str, name: str) -> Array | None:
        """Return one array of an entry, or None if there is none."""
        query = "SELECT npy FROM arrays WHERE key = ? AND name = ?"
        row = self._connection.execute(query, (key, name)).fetchone()
        return None if row is None else self._decode_array(key, row[0])

    def get_array_or_reader(self, key: str, name: str) -> Array | partial[Array | None] | None:
        """Return the array or, once `MAX_LOADED_ARRAY_BYTES` are loaded, a function that reads it."""
        if self._loaded_bytes < MAX_LOADED_ARRAY_BYTES:
            array = self.get_array(key, name)
            self._loaded_bytes += 0 if array is None else array.nbytes
            return array
        if not self._connection.execute(
            "SELECT 1 FROM arrays WHERE key = ? AND name = ?", (key, name)
        ).fetchone():
            return None
        return (
            partial(_read_array, self.directory, key, name)
            if self.directory
            else partial(self.get_array, key, name)
        )

    def get_arrays(self, key: str) -> dict[str, Array]:
        """Return all arrays of an entry by name."""
        rows = self._connection.execute("SELECT name, npy FROM arrays WHERE key = ?", (key,))
        return {name: self._decode_array(key, npy) for name, npy in rows.fetchall()}

    @contextmanager
    def detect_corruption(self, key: str) -> Iterator[None]:
        """Convert the errors from decoding the entry `key` into a `FeintError` that names it."""
        try:
            yield
        except FeintError:
            raise
        except (ValueError, TypeError, KeyError, AttributeError, SyntaxError, TokenError) as error:
            raise FeintError(
                f"the entry {key!r} of {Path(self.directory or '', DATABASE_NAME)} is corrupt "
                f"({type(error).__name__}: {str(error)[:120]}); restore the file from a backup, or delete "
                "that key from the tables `entries` and `arrays` and repeat the run to recompute it"
            ) from error

    def _decode_fields(self, key: str, text: str) -> dict[str, Any]:
        with self.detect_corruption(key):
            if not isinstance(fields := json.loads(text), dict):
                raise TypeError("its fields are not a JSON object")
            return fields

    def _decode_array(self, key: str, npy: bytes) -> Array:
        with self.detect_corruption(key):
            return _decode_npy(npy)

    @contextmanager
    def _begin_transaction(self) -> Iterator[sqlite3.Connection]:
        """Commit on exit, with fsync unless that would exceed `SYNC_TIME_FRACTION` of the elapsed time.

        Every commit survives the termination of the process. Only a power failure needs the fsync, and the
        next commit that has one also flushes those before it.
        """
        start_time = time.monotonic()
        should_sync = start_time >= self._next_sync_time - SYNC_BURST_SECONDS / SYNC_TIME_FRACTION
        if not self._connection.in_transaction:  # SQLite rejects the pragma inside a transaction.
            self._connection.execute(f"PRAGMA synchronous = {'NORMAL' if should_sync else 'OFF'}")
        with self._connection as transaction:
            yield transaction
        if should_sync:
            duration = time.monotonic() - start_time
            self._next_sync_time = max(self._next_sync_time, start_time) + duration / SYNC_TIME_FRACTION


def _decode_npy(npy: bytes) -> Array:
    """Equivalent to `np.load`, which spends most of its time parsing a header that all records have."""
    start = npy.index(b"\n", 12) + 1
    shape, is_fortran, dtype = _parse_npy_header(npy[:start])
    return np.frombuffer(npy, dtype, offset=start).reshape(shape, order="F" if is_fortran else "C").copy("K")


@lru_cache
def _parse_npy_header(text: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    npy_format.read_magic(file := io.BytesIO(text))
    return npy_format.read_array_header_1_0(file)


@contextmanager
def read_store(directory: PathLike) -> Iterator[Store]:
    """Open a stored run, also one that is still being written."""
    path = Path(directory).expanduser() / DATABASE_NAME
    if not path.is_file():
        raise FeintError(
            f"{directory} holds no run (it has no {DATABASE_NAME}); give the directory that `out` named"
        )
    with connect_database(path) as connection:
        if _is_uninitialized(connection, directory):
            raise FeintError(f"the run in {directory} stopped before it began; start it again")
        yield Store(connection, directory)


def _read_array(directory: PathLike, key: str, name: str) -> Array | None:
    with read_store(directory) as store:
        return store.get_array(key, name)


@contextmanager
def write_store(directory: PathLike | None, kind: str, identity: Mapping[str, Any]) -> Iterator[Store]:
    """Create a run, or reopen one with the same identity, as its only writer.

    A run that holds no results yet starts again, so that a call that failed at once can be corrected.
    If such a call created the run, it is removed.

    Args:
        directory: The run's directory, or None for a temporary store.
        kind: `"classifier"`, `"agent"` or `"sweep"`.
        identity: JSON-serializable values that a resumed run must match.
    """
    header = json.loads(json.dumps({"kind": kind, "identity": identity}))
    with ExitStack() as stack:
        if directory is None:  # SQLite spills a nameless database to a file that it deletes on close
            connection = sqlite3.connect("", check_same_thread=False)
            weakref.finalize(store := Store(connection, None), connection.close)
        else:
            connection, discard_new_run = stack.enter_context(
                lock_run_directory(Path(directory).expanduser())
            )
            store = Store(connection, directory)
        if _is_uninitialized(connection, directory):
            connection.executescript(f"""
                BEGIN;
                PRAGMA user_version = {FORMAT_VERSION};
                CREATE TABLE entries (key TEXT PRIMARY KEY, fields TEXT NOT NULL);
                CREATE TABLE arrays (key TEXT, name TEXT, npy BLOB NOT NULL, PRIMARY KEY (key, name));
            """)
            store.put("run", header)  # commits the tables too
        elif store.has_results:
            _check_same_identity(directory, store["run"], header)
        elif store["run"] != header:
            connection.execute("DELETE FROM entries")
            connection.execute("DELETE FROM arrays")
            store.put("run", header)
        connection.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
        try:
            yield store
        except BaseException as error:
            if directory is not None:
                _handle_failed_run(store, directory, error, discard_new_run)
            raise


def _handle_failed_run(
    store: Store, directory: PathLike, error: BaseException, discard_new_run: Callable[[], None]
) -> None:
    """Discard a failed run that holds nothing, or attach resume instructions, replacing inner ones."""
    had_resume_notes = remove_resume_notes(error)
    with suppress(sqlite3.DatabaseError):  # as on a full disk: the run is kept
        if store.is_discardable and not has_unrelated_files(Path(directory).expanduser()):
            return discard_new_run()
    if had_resume_notes or store.has_new_results or not isinstance(error, FeintError):
        error.add_note(_format_resume_note(directory, store.is_cli_resumable))


def remove_resume_notes(error: BaseException) -> bool:
    """Remove the resume instructions from `error`, and return whether there were any."""
    notes = getattr(error, "__notes__", [])
    found = [note for note in notes if note.startswith(RESUME_NOTE_PREFIX)]
    notes[:] = [note for note in notes if note not in found]
    return bool(found)


def _is_uninitialized(connection: sqlite3.Connection, directory: PathLike | None) -> bool:
    (found,) = connection.execute("PRAGMA user_version").fetchone()
    if found > FORMAT_VERSION:
        raise FeintError(
            f"the run in {directory} has format {found}, and this feint reads up to {FORMAT_VERSION}; "
            "upgrade feint"
        )
    return found == 0


def _format_resume_note(directory: PathLike, is_cli_resumable: bool | None) -> str:
    """A command that left out `--out` would repeat all queries in a new run, so the note names it."""
    resume, repeat = f"run `feint resume {directory}`", f"repeat the call or command with `--out {directory}`"
    instructions = {
        True: resume,
        False: repeat,
        None: f"{repeat}, or if it has only files and no secret, {resume}",
    }
    return f"{RESUME_NOTE_PREFIX}{instructions[is_cli_resumable]}."


def _check_same_identity(directory: PathLike | None, stored: dict[str, Any], given: dict[str, Any]) -> None:
    stored_value, given_value = ({"kind": header["kind"], **header["identity"]} for header in (stored, given))
    for name in stored_value | given_value:
        if stored_value.get(name) != given_value.get(name):
            raise FeintError(
                f"{directory} holds a run with a different {name} "
                f"({_describe_difference(stored_value.get(name), given_value.get(name))}); "
                "restore it to resume, or name a new directory for a new run"
            )


def _describe_difference(stored_value: Any, given_value: Any) -> str:
    if isinstance(stored_value, dict) and isinstance(given_value, dict):
        changed = [
            name for name in stored_value | given_value if stored_value.get(name) != given_value.get(name)
        ]
        return "; ".join(
            f"{name} {_describe_difference(stored_value.get(name), given_value.get(name))}"
            for name in changed
        )
    return f"was {str(stored_value)[:120]}, now {str(given_value)[:120]}"
