"""The run store: arrays, kills, concurrent readers and corrupt entries."""

import io
import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest

import feint
from feint.core.storage import read_store, write_store
from tests.reports.factories import create_classifier_run


def test_database_file_alone_holds_the_entries_of_an_open_writer(tmp_path):
    (copy_directory := tmp_path / "copy").mkdir()
    with write_store(tmp_path / "run", "test", {}) as writer, read_store(tmp_path / "run") as live_reader:
        for index in range(50):
            writer.put(f"record/{index}", {"index": index})
            assert live_reader[f"record/{index}"] == {"index": index}
        assert {path.name for path in (tmp_path / "run").iterdir()} == {"run.sqlite", "run.lock"}
        shutil.copy(tmp_path / "run" / "run.sqlite", copy_directory)
    with read_store(copy_directory) as reader:
        assert len(reader.list_entries("record/")) == 50


@pytest.mark.parametrize("open_store", [read_store, lambda directory: write_store(directory, "test", {})])
def test_write_ahead_log_of_a_killed_run_is_merged(open_store, tmp_path):
    with write_store(tmp_path / "run", "test", {}):
        pass
    with closing(sqlite3.connect(tmp_path / "run" / "run.sqlite", isolation_level=None)) as connection:
        connection.executescript("PRAGMA journal_mode = WAL; INSERT INTO entries VALUES ('record/0', '{}')")
        killed_directory = shutil.copytree(tmp_path / "run", tmp_path / "killed")
    assert (killed_directory / "run.sqlite-wal").stat().st_size > 0
    with open_store(killed_directory) as store:
        assert store.list_entries("record/") == [{}]
    assert not list(killed_directory.glob("run.sqlite-*"))


@pytest.mark.parametrize(
    "assignment",
    [
        "entries SET fields = '{\"index\": '",
        "entries SET fields = '[]'",
        "entries SET fields = '{}'",
        "arrays SET npy = substr(npy, 1, 130)",
        "arrays SET npy = x'00'",
    ],
)
def test_corrupt_entry_is_named_and_can_be_recomputed(assignment, tmp_path):
    expected_counts = create_classifier_run([0.01, 0.3], out=tmp_path).counts
    with closing(sqlite3.connect(tmp_path / "run.sqlite", isolation_level=None)) as connection:
        connection.execute(f"UPDATE {assignment} WHERE key = 'record/0'")
        with pytest.raises(feint.FeintError, match=r"'record/0' of .*run.sqlite is corrupt"):
            feint.load_run(tmp_path)
        for table in ("entries", "arrays"):
            connection.execute(f"DELETE FROM {table} WHERE key = 'record/0'")
    assert create_classifier_run([0.01, 0.3], out=tmp_path).counts == expected_counts


@pytest.mark.parametrize(
    "array",
    [
        np.arange(24, dtype=np.uint8).reshape(2, 3, 4),
        np.asfortranarray(np.arange(6.0).reshape(2, 3)),
        np.array(10),
        np.zeros((0, 3), ">f4"),
        np.ones(2, [("class", np.int64, 3), ("score", np.float32, 3)]),
    ],
)
def test_array_round_trips(array):
    with write_store(None, "test", {}) as store:
        store.put("key", {}, {"name": array})
        loaded = store.get_array("key", "name")
    assert np.array_equal(loaded, array) and loaded.dtype == array.dtype and loaded.flags.writeable


def test_pickled_array_is_rejected():
    np.save(npy := io.BytesIO(), np.array([{}]))
    with write_store(None, "test", {}) as store:
        store._connection.execute("INSERT INTO arrays VALUES ('key', 'name', ?)", (npy.getvalue(),))
        with pytest.raises(ValueError, match="OBJECT"):
            store.get_array("key", "name")
