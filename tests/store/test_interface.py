"""The same promises on a folder and on S3."""

from tests.store.interface import exercise, small_parts


def test_a_folder_keeps_what_it_is_given(tmp_path):
    exercise(str(tmp_path / "storage"))


def test_a_bucket_keeps_what_it_is_given(s3, monkeypatch):
    small_parts(monkeypatch)
    exercise(s3.prefix())
