"""The evaluation set: data larger than memory, subsets, and the pool of starting points."""

import tracemalloc
import zipfile

import cloudpickle
import numpy as np
import pytest

import feint
from feint.classifiers.data import arrays
from feint.classifiers.data.base import InputSpec
from feint.classifiers.evaluation_set import EvaluationSet


def create_evaluation_set(source, labels=None, targets=None, **settings):
    return EvaluationSet(feint.Data(source, labels, **settings), targets, None, 0, InputSpec())


@pytest.mark.parametrize("source_type", ["path", "view", "fortran"])
def test_npy_file_is_neither_fully_loaded_nor_pickled(tmp_path, source_type):
    path, shape = tmp_path / "large.npy", (20_000, 32, 32, 3)
    mapped = np.lib.format.open_memmap(path, "w+", np.uint8, shape, fortran_order=source_type == "fortran")
    mapped[7, 1, 2] = 1, 2, 3
    tracemalloc.start()
    evaluation_set = create_evaluation_set(mapped[1::2] if source_type == "view" else path, limit=2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    next(
        evaluation_set.starting_points.iterate_starting_points(
            evaluation_set.dataset.get_unit_input(0), 0, None
        )
    )
    assert peak < mapped.nbytes / 10 and len(pickled := cloudpickle.dumps(evaluation_set)) < 100_000
    assert np.array_equal(
        cloudpickle.loads(pickled).dataset.get_raw_input(3 if source_type == "view" else 7), mapped[7]
    )


def test_npz_file_above_the_memory_limit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(arrays, "MAX_IN_MEMORY_BYTES", 10**5)
    np.savez_compressed(tmp_path / "bomb.npz", np.zeros((100, 100, 100), np.uint8))
    with pytest.raises(feint.FeintError, match=r"decompresses to more than .* save it as a \.npy"):
        create_evaluation_set(tmp_path / "bomb.npz")


def test_array_header_larger_than_the_file_is_rejected(tmp_path):
    header = {"descr": "|u1", "fortran_order": False, "shape": (10**9, 224, 224, 3)}
    with (tmp_path / "a.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.write(tmp_path / "a.npy", "images.npy")
    for name in ("a.npy", "a.npz"):
        with pytest.raises(feint.FeintError, match=f"cannot read .*{name}"):
            create_evaluation_set(tmp_path / name)


def test_inputs_outside_the_subset_serve_as_starting_points():
    inputs = np.full((50, 12), 0.5, np.float32)
    inputs[:, 0], labels = np.linspace(0, 1, 50), np.arange(50) % 2
    evaluation_set = create_evaluation_set(inputs, labels, limit=1)
    (index,) = evaluation_set.indices
    starting_points = list(
        evaluation_set.starting_points.iterate_starting_points(
            evaluation_set.dataset.get_unit_input(index), labels[index], None
        )
    )
    assert sorted(start[0, 0, 0] for start in starting_points) == inputs[labels != labels[index], 0].tolist()


def test_starting_point_pool_loads_one_chunk_once(monkeypatch):
    evaluation_set = create_evaluation_set(np.random.default_rng(0).random((2000, 4)), np.arange(2000) % 2)
    x, loaded_indices, get_raw_input = (
        evaluation_set.dataset.get_unit_input(0),
        [],
        evaluation_set.dataset.get_raw_input,
    )
    monkeypatch.setattr(
        evaluation_set.dataset,
        "get_raw_input",
        lambda index: loaded_indices.append(index) or get_raw_input(index),
    )
    for _ in range(20):
        next(evaluation_set.starting_points.iterate_starting_points(x, 0, None))
    assert len(loaded_indices) == 64
