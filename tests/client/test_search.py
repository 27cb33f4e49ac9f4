"""A search finds every job of the history, wherever it is kept, in requests that do not grow with the history."""

import json
import shutil
import threading
from pathlib import Path

import pytest

import fleet
from fleet.admin.gc import removal
from fleet.admin.gc.catalog import JobCatalog
from fleet.coordinator.background.cataloguer import Cataloguer
from fleet.model import layout
from fleet.model.errors import SpecError
from fleet.model.job_query import JobQuery
from fleet.store.jobs import catalog, job_files
from fleet.store.jobs.search import search
from fleet.store.objects.storage import open_storage
from tests.harness import cli, start

V1 = Path(__file__).parents[1] / "formats/v1/storage"


def ids(jobs):
    return [job["id"] for job in jobs]


def add_old_jobs(storage, numbers):
    """Finished jobs as the first release left them: with no mark, owner or tags."""
    model = json.loads(next(V1.glob("jobs/*/record.json")).read_text())
    records = [{**model, "id": f"old-{number}", "submitted_at": 1000.0 + number} for number in numbers]
    storage.put_all({layout.job(each["id"], "record.json"): json.dumps(each).encode() for each in records})


def test_jobs_are_filtered_and_ranked_alike_from_redis_from_marks_and_from_the_catalog(cluster, monkeypatch, tmp_path):
    def submit(owner, source, **options):
        monkeypatch.setenv("LOGNAME", owner)
        return start(source, tags={"test": tmp_path.name, **options.pop("tags", {})}, **options)

    def found(**conditions):
        return ids(fleet.find_jobs(**{**conditions, "tags": {"test": tmp_path.name, **conditions.get("tags", {})}}))

    many = "train.report({**{f'm{n}': n for n in range(70)}, 'loss': 0.3})"
    first = submit("ada", f"train.report({{'loss': 0.1}}); {many}", name='Große "Läufe"', tags={"v": 2})
    second = submit("grace", "train.report({'loss': 0.2}); train.report({'other': 1}); exit(3)", params={"lr": 0.5})
    third = submit("ada", "train.report({'loss': float('nan')})")
    waiting = submit("ada", "", workers=64)
    for job in (first, second, third):
        job.result(100, raise_on_error=False)

    def check():
        assert found() == [waiting.id, third.id, second.id, first.id]
        assert (found(mine=True, limit=2), found(owner="grace")) == ([waiting.id, third.id], [second.id])
        assert found(state=["failed", "queued"]) == [waiting.id, second.id]
        assert found(tags={"v": 2}) == found(search='"LÄUFE" grosse') == found(rank_by="m69:max") == [first.id]
        assert (found(search="lr=0.5"), found(search="lr=0.5 ada"), found(search=".*")) == ([second.id], [], [])
        assert (found(rank_by="loss"), found(rank_by="loss:max", limit=1)) == ([second.id, first.id], [first.id])

    redis, storage = cluster.redis.client, open_storage(cluster.storage)
    check()
    job_files.forget(redis, first.id), job_files.forget(redis, second.id)
    check()
    catalog.update(storage, audit=False)
    check()
    shown = cli("jobs", "--tag", f"test={tmp_path.name}", "--rank-by", "loss", "--top", 1).stdout.splitlines()
    assert [line.split()[0:3:2] for line in shown] == [["ID", "loss"], [second.id, "0.2"]]
    listed = json.loads(cli("jobs", "--mine", "--tag", f"test={tmp_path.name}", "--last", 2, "--json").stdout)
    assert ids(listed) == [third.id, waiting.id]

    removal.discard(JobCatalog(redis, storage), first._record())
    assert first.id not in found()
    catalog.update(storage, audit=False)
    assert not catalog.Marks(storage).has_removals
    assert first.id.encode() not in catalog.read_shard(storage, catalog.shard_of(first.id))


def test_a_ranking_leaves_out_what_a_restart_has_undone(cluster, tmp_path):
    source = """
        if ATTEMPT == 1:
            train.report({"accuracy": 0.99, "step": 50}), sys.exit(1)
        train.report({"loss": 5, "epoch": 3}), train.report({"other": 1})
    """
    start(source, max_failures=1, tags={"test": tmp_path.name}).result(100)
    for metric, values in (("accuracy", []), ("step:max", []), ("loss", [5]), ("epoch:max", [3])):
        assert [each["value"] for each in fleet.find_jobs(tags={"test": tmp_path.name}, rank_by=metric)] == values


def test_the_first_releases_jobs_are_found_before_and_after_the_leader_has_catalogued_them(tmp_path):
    storage = open_storage(str(shutil.copytree(V1, tmp_path / "storage")))

    def answers():
        queries = JobQuery(), JobQuery(states=["failed"]), JobQuery(search="FINISHED", metric="step")
        return [[(job["name"], job.get("value")) for job in search(None, storage, query)] for query in queries]

    before = answers()
    assert (len(before[0]), before[1:]) == (5, [[("failed", None)], [("finished", 1)]])
    Cataloguer(storage, threading.Event()).update_if_due()
    assert sum(len((catalog.read_shard(storage, n) or b"").splitlines()) for n in range(catalog.SHARDS)) == 2
    assert answers() == before


def test_a_damaged_catalog_or_record_hides_no_other_job_and_an_audit_repairs_the_catalog(tmp_path):
    storage = open_storage(str(tmp_path))
    add_old_jobs(storage, range(20))
    storage.put("jobs/broken/record.json", b"{")
    catalog.update(storage, audit=False)
    storage.put(layout.catalog_shard(catalog.shard_of("old-7")), b"damaged")
    assert ids(search(None, storage, JobQuery())) == [f"old-{number}" for number in range(19, -1, -1)]

    add_old_jobs(storage, [20]), storage.delete_folder("jobs/old-19")
    catalog.update(storage, audit=True)
    assert ids(search(None, storage, JobQuery(limit=2))) == ["old-20", "old-18"]
    assert b"old-7" in catalog.read_shard(storage, catalog.shard_of("old-7"))


def test_a_search_makes_as_many_requests_to_s3_with_five_times_the_jobs(s3):
    storage, counts = open_storage(s3.prefix()), []

    class Counting:
        def __getattr__(self, name):
            counts[-1].append(name)
            return getattr(storage, name)

    for size in (40, 200):
        add_old_jobs(storage, range(size))
        catalog.update(storage, audit=True)
        counts.append([])
        assert len(search(None, Counting(), JobQuery(search="old"))) == size
        assert search(None, Counting(), JobQuery(metric="loss")) == []
    assert sorted(counts[0]) == sorted(counts[1])


@pytest.mark.parametrize(
    ("conditions", "complaint"),
    [
        ({"state": "done"}, "choose from queued"),
        ({"mine": True, "owner": "ada"}, "choose one"),
        ({"search": " "}, "cannot be empty"),
        ({"search": "x" * 1001}, "1000 characters"),
        ({"rank_by": "score"}, "score:min or score:max"),
        ({"limit": 0}, "1 or more"),
    ],
)
def test_a_bad_query_is_refused(conditions, complaint):
    with pytest.raises(SpecError, match=complaint):
        fleet.find_jobs(**conditions)


def test_an_option_that_would_have_no_effect_is_refused():
    assert "--top needs --rank-by" in cli("jobs", "--top", 3, code=2).stderr
    assert "give --top" in cli("jobs", "--last", 3, "--rank-by", "loss", code=2).stderr
    assert cli("jobs", "--mine").stderr == "no jobs match\n"
