"""A file that is written is no more open than it should be."""

import os
import stat

import pytest

from roofcast.models import files


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o664])
def test_a_file_is_never_more_open_than_the_one_it_replaces(write, monkeypatch, mode):
    path, at_birth, real_open = write("p.toml", "old"), [], os.open
    path.chmod(mode)

    def spy(*arguments, **options):
        descriptor = real_open(*arguments, **options)
        at_birth.append(stat.S_IMODE(os.fstat(descriptor).st_mode))
        return descriptor

    monkeypatch.setattr(os, "open", spy)
    files.write_text(path, "new")
    assert (at_birth, stat.S_IMODE(path.stat().st_mode), path.read_text()) == ([0o600], mode, "new")


def test_a_new_file_follows_the_umask(write, tmp_path):
    files.write_text(tmp_path / "new", "")
    assert (tmp_path / "new").stat().st_mode == write("plain", "").stat().st_mode


def test_an_output_may_be_a_pipe():
    reading, writing = os.pipe()
    with open(reading) as pipe:
        with open(writing, "w"):
            files.write_text(f"/dev/fd/{writing}", "rows")
        assert pipe.read() == "rows"
