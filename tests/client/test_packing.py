"""Which of a folder's files travel with a job."""

import io
import os
import subprocess
import zipfile
from pathlib import Path

import pytest

from fleet.client.submission import ignore_rules, packing
from fleet.model.errors import SpecError
from tests.harness import script

KEY = "-----BEGIN OPENSSH PRIVATE " + "KEY-----\nmade-up\n"
TOKEN = "hf_" + "madeUp0" * 5


@pytest.fixture(autouse=True)
def _own_git_settings(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))


def write(*names):
    for name in names:
        script("x = 1\n", name)


def git(*arguments):
    subprocess.run(["git", "-c", "user.name=a", "-c", "user.email=a@b", *arguments], check=True, capture_output=True)


def sent(folder=".", **options):
    names = zipfile.ZipFile(io.BytesIO(packing.archive(Path(folder).absolute(), **options))).namelist()
    return {name for name in names if not name.endswith(("/", "ignore"))}


def test_key_files_stay_behind_and_are_named_even_if_git_tracks_them(tmp_path, capsys):
    by_name = [".env", "app/.env.local", ".netrc", "kaggle.json", ".docker/config.json"]
    by_contents = {
        "deploy_key": KEY,
        "certs/server.pem": KEY,
        "project-1234.json": '{"type": "service_account", "private_key": "' + KEY.replace("\n", "\\n") + '"}',
        "hub.txt": TOKEN + "\n",
        "prod.env": "export WANDB_API_KEY='made-up'\n",
    }
    ordinary = {".env.example", "certs/ca.pem", "sizes.env", "secrets.py", "tokenizer.json", ".docker/Dockerfile"}
    write(*by_name, *ordinary, ".ssh/config", ".aws/credentials", tmp_path / ".ssh/known_hosts")
    for name, text in by_contents.items():
        script(text, name)
    Path("linked").symlink_to(tmp_path / ".ssh")
    assert sent() == ordinary
    said = capsys.readouterr().err
    assert [name for name in (*by_name, *by_contents, ".ssh/", ".aws/", "linked/") if name not in said] == []
    assert TOKEN not in said
    git("init")
    git("add", ".")
    assert sent() == ordinary


def test_a_key_file_travels_only_when_fleetignore_gives_its_own_name():
    write(".env", "app/.env", "conf/kaggle.json", ".aws/config", ".aws/credentials", ".kube/config")
    script("!*.json\n!conf/\n!.*\n", ".fleetignore")
    assert sent() == set()
    script("!/.env\n!.aws/config\n!.kube/\n", ".fleetignore")
    assert sent() == {".env", ".aws/config", ".kube/config"}


def test_what_git_excludes_stays_behind_from_a_subfolder_and_a_worktree_too(tmp_path, capsys):
    git("init")
    git("commit", "--allow-empty", "-m", "first")
    git("worktree", "add", tmp_path / "tree")
    script("notes.txt\n", ".git/info/exclude")
    script("*.mine\n", tmp_path / "config/git/ignore")
    for folder in (Path("sub"), tmp_path / "tree"):
        write(folder / "notes.txt", folder / "a.mine", folder / "train.py")
        assert sent(folder) == {"train.py"}
        said = capsys.readouterr().err
        assert ".git/info/exclude lists them: notes.txt" in said
        assert "a.mine" in said


def test_a_git_that_hangs_fails_the_packing_and_is_never_run_by_a_worker(tmp_path, monkeypatch):
    script("cache/\n", "inner/.gitignore")
    git("init", "inner")
    os.mkfifo(tmp_path / "gitconfig")  # Git waits for ever to open it.
    monkeypatch.setattr(ignore_rules, "GIT_TIMEOUT_S", 0.1)
    with pytest.raises(SpecError, match=r"cannot tell which files to send.*gave no answer"):
        sent()
    rules = ignore_rules.Rules(asks_git=False).inside(os.getcwd()).inside(os.path.abspath("inner"))
    assert rules.ignored_by(os.path.abspath("inner/cache"), True) == ".gitignore"


def test_files_that_git_tracks_travel_whatever_gitignore_says(capsys):
    tracked = {"pkg/data/__init__.py", "pkg/data/vocabulary.txt", "small.csv"}
    write(*tracked, "docs/page.md", "vendor/lib/data/loader.py")
    git("init")
    git("add", "pkg", "small.csv", "docs")
    git("-C", "vendor/lib", "init")
    git("-C", "vendor/lib", "add", ".")
    write("pkg/data/download.bin", "data/big.bin", "large.csv")
    script("data/\n*.csv\n", ".gitignore")
    script("docs/\n", ".fleetignore")
    assert sent() == {*tracked, "vendor/lib/data/loader.py"}
    assert ".gitignore lists them: data/, large.csv, pkg/data/download.bin." in capsys.readouterr().err
    assert sent("pkg", source_only=True) == {"data/__init__.py"}


@pytest.mark.parametrize(
    ("gitignore", "fleetignore", "expected"),
    [
        ("data/", "!data/labels.csv", {"data/labels.csv"}),
        ("/data", "!/data/*.csv", {"data/labels.csv"}),
        ("data/", "!**/more.csv", {"data/deep/more.csv"}),
        ("data/", "!data/deep/", {"data/deep/more.csv", "data/deep/image.png"}),
        ("data/", "!data/**/*.csv", {"data/labels.csv", "data/deep/more.csv"}),
        ("data/", "!data/", {"data/labels.csv", "data/big.bin", "data/deep/more.csv", "data/deep/image.png"}),
        ("data/", "!data/deep/private.txt", {"data/deep/private.txt"}),
        ("data/", "!*.csv", set()),
        ("", "data/\n!data/labels.csv", {"data/labels.csv"}),
        ("data/\n!data/labels.csv", "", set()),
    ],
)
def test_fleetignore_brings_back_a_path_from_an_ignored_folder(gitignore, fleetignore, expected):
    write("data/labels.csv", "data/big.bin", "data/deep/more.csv", "data/deep/image.png", "data/deep/private.txt")
    script("private.txt", "data/deep/.gitignore")
    script(gitignore, ".gitignore")
    script(fleetignore, ".fleetignore")
    assert sent() == expected


def test_a_kept_archive_is_sent_only_for_the_very_same_files(monkeypatch):
    for number in range(100):
        Path(f"m{number}.py").write_text("lr = 1")

    def packed():
        return zipfile.ZipFile(io.BytesIO(packing.archive(Path.cwd())))

    first = packing.archive(Path.cwd())
    with monkeypatch.context() as patched:
        patched.delattr("fleet.store.jobs.code.zipped")
        assert packing.archive(Path.cwd()) == first
    (kept,) = Path(os.environ["FLEET_HOME"], "archives").iterdir()
    kept.write_bytes(kept.read_bytes()[:-1])
    assert packing.archive(Path.cwd()) == first

    before = os.stat("m7.py")
    Path("m7.py").write_text("lr = 2")
    os.utime("m7.py", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert packed().read("m7.py") == b"lr = 2"
    os.chmod("m7.py", 0o755)
    assert packed().getinfo("m7.py").external_attr >> 16 & 0o100
    for name in ("m1.py", "m2.py", "m3.py"):
        Path(name).rename(f"new_{name}")
        assert f"new_{name}" in packed().namelist()
    assert len(list(kept.parent.iterdir())) == 4
