"""A queued job brings its code as a zip, runs in a folder of its own, and leaves outputs."""

import shutil
import zipfile
from pathlib import Path

import pytest

import fleet
from fleet.model.errors import SpecError
from fleet.store.objects.storage import open_storage
from tests.harness import cli, script

LONG = 90
SOURCE = "import helper, pathlib; pathlib.Path('out.txt').write_text(helper.WORD)"


def project(word="first"):
    script(SOURCE, "project/train.py")
    script(f"WORD = {word!r}", "project/helper.py")
    return "project"


def send(shop, **spec):
    return shop.app.send_task("fleet.submit", [{"command": "train.py", **spec}], queue="fleet")


def output(result):
    folder, _, name = result.get(LONG)["outputs"]["out.txt"].rpartition("/")
    return open_storage(folder).get(name).decode()


def upload(cluster, path):
    open_storage(f"{cluster.storage}-code").put_file(Path(path).name, Path(path))
    return f"{cluster.storage}-code/{Path(path).name}"


def test_a_packed_folder_runs_from_the_queue_and_the_cli_and_outlasts_the_jobs_that_used_it(shop):
    script("TOKEN=1", "project/.env")
    packed = cli("pack", project()).stdout.strip()
    shutil.rmtree("project")
    first = send(shop, working_dir=packed)
    assert (output(first), output(send(shop, working_dir=packed))) == ("first", "first")
    assert first.get()["outputs"].keys() == {"out.txt"}
    assert ".env" not in cli("run", "--working-dir", packed, "--", "ls", "-A").stdout
    job = fleet.get_job(first.id)
    open_storage(job._backend.storage_url()).delete(f"blobs/{job.status()['spec']['code']}")  # As `fleet gc` may.
    assert output(send(shop, working_dir=packed)) == "first"


@pytest.mark.parametrize("with_folder", [False, True])
def test_a_zip_in_s3_or_in_a_folder_runs_with_or_without_its_top_folder(shop, cluster, with_folder):
    made = shutil.make_archive("code", "zip", *((".", project()) if with_folder else (project(),)))
    assert output(send(shop, working_dir=upload(cluster, made))) == "first"
    assert output(send(shop, working_dir=str(Path(made).absolute()), command="python -m train")) == "first"


def test_a_zips_only_folder_stays_if_the_command_names_it(shop, cluster):
    url = upload(cluster, shutil.make_archive("named", "zip", ".", project()))
    assert output(send(shop, working_dir=url, command="python project/train.py")) == "first"


def test_a_zip_that_cannot_be_used_is_refused_by_name(shop, cluster):
    with zipfile.ZipFile("outside.zip", "w") as archive:
        archive.writestr("../train.py", "")
    with zipfile.ZipFile("link.zip", "w") as archive:
        archive.writestr(link := zipfile.ZipInfo("train.py"), "elsewhere.py")
        link.external_attr = 0o120777 << 16
    causes = {
        upload(cluster, script("no zip", "text.zip")): "text.zip cannot be unpacked",
        upload(cluster, "outside.zip"): "outside.zip cannot be unpacked",
        upload(cluster, "link.zip"): "is a symbolic link",
        f"{cluster.storage}-code/absent.zip": "there is no file at",
        f"{cluster.storage}-code/folder": "a .zip file, or what `fleet pack` prints",
    }
    for url, cause in causes.items():
        with pytest.raises(SpecError, match=cause):
            send(shop, working_dir=url).get(LONG)


def test_jobs_without_code_each_start_in_an_empty_folder(shop):
    for _ in range(2):
        assert output(shop.job("assert not os.listdir(); Path('out.txt').write_text('mine')").delay()) == "mine"


def test_a_finished_run_is_not_returned_for_other_code_or_another_previous_result(shop, cluster):
    def run(word):
        script("from fleet import train; train.report({}, train.Checkpoint.from_directory('.'))", "project/train.py")
        script(word, "project/helper.py")
        spec = {"command": "train.py", "working_dir": cli("pack", "project").stdout.strip()}
        spec |= {"name": "nightly", "storage_path": f"{cluster.storage}-runs"}
        return shop.app.signature("fleet.submit", [spec], queue="fleet")

    run("first").delay("monday").get(LONG)
    with pytest.raises(SpecError, match="the files in its working_dir are different"):
        run("second").delay("monday").get(LONG)
    with pytest.raises(SpecError, match="the previous step's result is different"):
        run("first").delay("tuesday").get(LONG)


@pytest.mark.parametrize("encoding", ["utf-8", "cp437"])
def test_a_zip_keeps_its_names_and_its_top_folder_is_found_among_a_macs_litter(shop, cluster, encoding):
    name = "données".encode(encoding)
    for top in ("", "project/"):
        with zipfile.ZipFile("raw.zip", "w") as archive:
            archive.writestr(f"{top}train.py", "open('out.txt', 'w').write(open('données').read())")
            for path in (top + "x" * len(name), ".DS_Store", "__MACOSX/._train.py"):
                archive.writestr(path, "read")
        Path("unmarked.zip").write_bytes(Path("raw.zip").read_bytes().replace(b"x" * len(name), name))
        assert output(send(shop, working_dir=upload(cluster, "unmarked.zip"))) == "read"


def test_a_spec_can_be_the_tasks_keywords_and_a_tar_file_is_refused(shop):
    result = shop.app.send_task("fleet.submit", kwargs={"command": "touch out.txt", "workers": 2}, queue="fleet")
    assert output(result) == ""
    with pytest.raises(SpecError, match=r"a \.zip file"):
        send(shop, working_dir="/shared/code.tar.gz").get(LONG)
