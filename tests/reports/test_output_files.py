"""Exports are atomic, and replace only the files that feint wrote."""

import os
import stat

import pytest

import feint
from feint.core.output_files import MANIFEST_NAME, write_file
from feint.reports import save_plots
from feint.reports.export import write_text
from tests.reports.factories import create_classifier_run

EXPORTS = {
    "rows.csv": lambda run, path: run.to_csv(path),
    "rows.json": lambda run, path: run.to_json(path),
    "report.html": lambda run, path: run.report(path),
    "examples.npz": lambda run, path: run.save_adversarial(path),
    "labels.csv": lambda run, path: run.save_adversarial(path.parent),
    "00000.npy": lambda run, path: run.save_adversarial(path.parent),
    "success-by-queries.png": lambda run, path: save_plots(run, path.parent),
}


@pytest.fixture(scope="module")
def runs():
    return create_classifier_run([0.01, 0.3]), create_classifier_run([0.02, 0.01, 0.3])


@pytest.mark.parametrize("name", EXPORTS)
def test_export_refuses_a_user_file_and_writes_nothing(name, runs, tmp_path):
    (path := tmp_path / name).write_bytes(b"user data")
    with pytest.raises(feint.FeintError, match=f"{name} exists, and feint did not write it"):
        EXPORTS[name](runs[0], path)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"user data"


@pytest.mark.parametrize("name", EXPORTS)
def test_export_replaces_an_earlier_export(name, runs, tmp_path):
    EXPORTS[name](runs[0], path := tmp_path / name)
    first_content = path.read_bytes()
    EXPORTS[name](runs[1], path)
    assert path.read_bytes() != first_content


def test_modified_export_is_not_replaced(tmp_path):
    write_text("first", path := tmp_path / "rows.csv").write_text("first, annotated")
    with pytest.raises(feint.FeintError, match="modified since"):
        write_text("second", path)
    assert path.read_text() == "first, annotated"


def test_interrupted_write_keeps_the_previous_content(tmp_path):
    def write_partially(stream):
        stream.write(b"sec")
        raise KeyboardInterrupt

    path = write_text("first", tmp_path / "rows.csv")
    with pytest.raises(KeyboardInterrupt):
        write_file(path, write_partially)
    assert path.read_text() == "first"
    assert {path.name for path in tmp_path.iterdir()} == {"rows.csv", MANIFEST_NAME}


def test_replacement_keeps_symbolic_links_and_permissions(tmp_path):
    (target := write_text("first", tmp_path / "target.csv")).chmod(0o600)
    (link := tmp_path / "link.csv").symlink_to(target)
    write_text("second", link)
    assert link.is_symlink() and target.read_text() == "second"
    assert stat.S_IMODE(target.stat().st_mode) == 0o600


def test_pipe_is_written_directly():
    read_descriptor, write_descriptor = os.pipe()
    write_text("rows", f"/dev/fd/{write_descriptor}")
    os.close(write_descriptor)
    with os.fdopen(read_descriptor) as stream:
        assert stream.read() == "rows"


def test_outputs_of_a_stored_run_without_manifests_are_replaced(runs, tmp_path):
    stored_run = create_classifier_run([0.02], out=tmp_path)
    runs[0].report(tmp_path)
    runs[0].save_adversarial(tmp_path / "adversarial")
    for manifest in list(tmp_path.rglob(MANIFEST_NAME)):
        manifest.unlink()
    assert stored_run.report(tmp_path).read_text() == feint.reports.render_report(stored_run)
    assert stored_run.save_adversarial(tmp_path / "adversarial") == [tmp_path / "adversarial" / "00000.npy"]
