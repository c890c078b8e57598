import bz2
import shutil

import pytest

from ranktrace.read.inputs import read_inputs

LINE = "alpha:7:7 [0] NCCL INFO NCCL version 2.22.3+cuda12.2\n"


def outcome(folder, path):
    (file,) = read_inputs([path], folder / "read")
    return file.outcome.status, file.outcome.detail


@pytest.mark.parametrize(("form", "name"), [("tar", "tar"), ("gztar", "tar"), ("zip", "zip")])
def test_an_archive_is_not_taken_for_a_log(tmp_path, form, name):
    (tmp_path / "job").mkdir()
    (tmp_path / "job/out.log").write_text(LINE)
    archive = shutil.make_archive(tmp_path / "job", form, tmp_path / "job")
    assert outcome(tmp_path, tmp_path / archive) == ("skipped", f"a {name} file: unpack it first")


@pytest.mark.parametrize(
    ("content", "mend"), [(bz2.compress(LINE.encode()), "unpack"), (LINE.encode("utf-16"), "iconv")]
)
def test_a_log_in_another_encoding_is_told_how_to_be_read(tmp_path, content, mend):
    (tmp_path / "out.log").write_bytes(content)
    assert mend in outcome(tmp_path, tmp_path / "out.log")[1]
