"""Which files count as feint's own in a directory that has no manifest."""

import pytest

import feint
from feint.core.output_files import write_file


def write_new_content(path):
    return write_file(path, lambda stream: stream.write(b"new"))


@pytest.mark.parametrize("name", ["report.html", "adversarial/labels.csv"])
def test_user_file_in_a_run_directory_is_kept(name, tmp_path):
    (tmp_path / "run.sqlite").touch()
    (tmp_path / "adversarial").mkdir()
    (tmp_path / name).write_text("file,label\ncat.png,3\n")
    with pytest.raises(feint.FeintError, match="feint did not write it"):
        write_new_content(tmp_path / name)
    assert (tmp_path / name).read_text() == "file,label\ncat.png,3\n"


def test_report_is_recognized_by_its_title(tmp_path):
    (tmp_path / "old.html").write_text("<title>model.onnx · Classifier report</title>", encoding="utf-8")
    assert write_new_content(tmp_path / "old.html").read_text() == "new"
