"""Long histories are read a page at a time, and a page says what a reading of the whole would."""

import json
import math
import random

import pytest

import fleet
from fleet.client.direct import log_pages
from fleet.model import layout, limits
from fleet.model.errors import SpecError
from fleet.store.feeds import compaction, segments, summaries
from fleet.store.feeds.curves import Curves
from fleet.store.jobs.history import History
from fleet.store.objects.storage import open_storage
from fleet.store.redis import keys
from tests.harness import Gate, cli, run, start, until

JOB = "a/b é"


class Counting:
    """A storage that notes what is fetched, and can do something just before."""

    def __init__(self, storage):
        self.storage, self.fetched, self.before_get = storage, [], lambda key: None

    def get(self, key):
        self.before_get(key)
        self.fetched.append(key)
        return self.storage.get(key)

    def __getattr__(self, name):
        return getattr(self.storage, name)


@pytest.fixture(params=["folder", "s3"])
def storage(request, tmp_path):
    url = request.getfixturevalue("s3").prefix() if request.param == "s3" else str(tmp_path / "storage")
    return Counting(open_storage(url))


@pytest.fixture
def folder(tmp_path):
    return Counting(open_storage(str(tmp_path / "storage")))


def archive(storage, feed, entries, first=1, each=3):
    for at in range(0, len(entries), each):
        some = entries[at : at + each]
        body = b"".join(json.dumps(rows).encode() + b"\n" for rows in some)
        storage.put(segments.segment_key(JOB, feed, first + at, first + at + len(some) - 1), body)


def output(rank, *lines):
    return {"time": 0, "attempt": 1, "rank": rank, "stream": "stdout", "lines": list(lines)}


def report(index, attempt=1, rank=0, kind="report", **metrics):
    head = {"attempt": attempt, "rank": rank, "kind": kind, "index": index, "serial": index}
    return {**head, "time": float(index), "metrics": metrics}


def started(attempt, origin=None):
    origin = origin and {"job_id": JOB, "attempt": origin[0], "index": origin[1]}
    return {"kind": "started", "attempt": attempt, "job_id": JOB, "resume_from": origin}


def curves_of(history):
    return list(history.summary(JOB, "results")["curves"].view())


def lines_of(rows, rank=None):
    return [line for row in rows if rank in (None, row.get("rank")) for line in row["lines"]]


@pytest.mark.parametrize("separators", [(",", ":"), (", ", ": "), (" ,\t", " :  ")])
def test_a_ranks_lines_and_fleets_notes_are_found_whatever_the_spacing_and_order_of_fields(folder, separators):
    rank_last = {"stream": "stdout", "lines": ["wanted"], "rank": 1}
    note = segments.note_row(1.0, "a decision")
    entries = [[rank_last], [output(12, 'not "rank":1,')], [note]]
    encoded = [json.dumps(rows, separators=separators).encode() for rows in entries]
    assert [segments.rows_of(entry, 1) for entry in encoded] == [[rank_last], [], []]
    folder.put(segments.segment_key(JOB, "log", 1, 3), b"\n".join(encoded))
    compaction.compact(folder, JOB, "log")
    archive(folder, "log", [[output(0, "later")]], first=4)
    history = History(None, lambda: folder)
    assert lines_of(log_pages.tail(history, JOB, 1, 5)[0]) == ["wanted"]
    assert history.summary(JOB, "log")["story"] == [note]


def test_pages_of_a_log_add_up_to_all_of_it_in_either_direction_however_it_is_compacted(storage, monkeypatch):
    monkeypatch.setattr(compaction, "_MERGED_BYTES", 3000)
    monkeypatch.setattr(log_pages, "_SEARCHED_BYTES", 4000)
    chance, history = random.Random(0), History(None, lambda: storage)
    entries = [
        [output(chance.randrange(2), *(f'{number}.{row}.{at} "rank": 7,' for at in range(chance.randrange(9))))
         for row in range(2)]
        for number in range(45)
    ]  # fmt: skip
    entries[1].append(output(7, "once"))
    entries[20].append(segments.note_row(1.0, "a decision"))
    archive(storage, "log", entries[:12])
    compaction.compact(storage, JOB, "log")
    archive(storage, "log", entries[12:30], first=13)
    archive(storage, "log", entries[30:39], first=10**6)  # As after `fleet recover`.
    compaction.compact(storage, JOB, "log")
    archive(storage, "log", entries[39:], first=10**6 + 9)
    rows = [row for entry in entries for row in entry]
    assert list(history.rows(JOB, "log")) == rows
    assert len(storage.children(layout.job(JOB, "log"))) <= 8
    assert history.summary(JOB, "log")["story"] == [entries[20][-1]]
    for rank in (None, 1, 7, 9):
        page = log_pages.page(history, JOB, rank=rank, lines=37)
        backward, end = lines_of(page["rows"]), page["after"]
        while page["before"]:
            page = log_pages.page(history, JOB, rank=rank, lines=37, before=page["before"])
            assert len(lines_of(page["rows"])) <= 37
            backward[:0] = lines_of(page["rows"])
        forward, cursor = [], "1.0"
        while cursor != end:
            page = log_pages.page(history, JOB, rank=rank, lines=37, after=cursor)
            forward, cursor = forward + lines_of(page["rows"]), page["after"]
        assert forward == backward == lines_of(rows, rank)
    assert lines_of(log_pages.tail(history, JOB, 7, 5)[0]) == ["once"]
    with pytest.raises(SpecError, match="not a place"):
        log_pages.page(history, JOB, before="../x")


def test_a_page_fetches_only_the_segments_that_it_shows(folder, monkeypatch):
    monkeypatch.setattr(compaction, "_MERGED_BYTES", 1)
    archive(folder, "log", [[output(int(number == 4), str(number))] for number in range(300)])
    archive(folder, "results", [[report(number, loss=number)] for number in range(1, 301)])
    for feed in ("log", "results"):
        compaction.compact(folder, JOB, feed)
    history = History(None, lambda: folder)
    for read, count in (
        (lambda: log_pages.page(history, JOB, lines=2), 1),
        (lambda: log_pages.page(history, JOB, rank=1), 2),
        (lambda: curves_of(history), 0),
    ):
        folder.fetched.clear()
        assert read()
        assert len(folder.fetched) == 1 + count


def test_a_reader_loses_nothing_when_its_segments_are_joined_under_it_or_a_compaction_dies(folder, monkeypatch):
    entries = [[output(0, str(number))] for number in range(30)]
    history, expected = History(None, lambda: folder), [str(number) for number in range(30)]

    def compact_at_the_third_fetch(key):
        if len(folder.fetched) == 2:
            compaction.compact(folder.storage, JOB, "log")

    for read in (lambda: history.rows(JOB, "log"), lambda: log_pages.page(history, JOB)["rows"]):
        folder.delete_folder(layout.job(JOB))
        archive(folder, "log", entries)
        folder.fetched, folder.before_get = [], compact_at_the_third_fetch
        assert lines_of(read()) == expected
        assert len(folder.children(layout.job(JOB, "log"))) == 1

    archive(folder, "log", entries)  # The parts again, as if the compaction had died before it deleted them.
    for summary in (b"{", b'{"version": 2}'):
        folder.put(layout.summary(JOB, "log"), summary)
        assert lines_of(history.rows(JOB, "log")) == lines_of(log_pages.page(history, JOB)["rows"]) == expected
    compaction.compact(folder, JOB, "log")
    assert len(folder.children(layout.job(JOB, "log"))) == 1
    assert summaries.load(folder, JOB, "log")["cursor"] == 30


def test_a_curve_is_short_and_keeps_spikes_rare_metrics_and_what_a_restart_superseded(folder):
    rows = [started(1)]
    for index in range(1, 20_001):
        rare = {"val": {"loss": 1 / index}, "odd": math.nan, "huge": 10**400, "text": "x"} if index % 5000 == 0 else {}
        rows += [
            report(index, loss={7777: 1e6, 9000: math.nan}.get(index, 1.0), **rare),
            report(index, rank=1, loss=-1.0),
        ]
    rows += [rows[-2], started(2, (1, 15_000)), report(1, attempt=2, loss=2.0)]
    rows += [report(1, attempt=2, rank=3, kind="log", own=5, step=70)]
    entries = [rows[at : at + 1000] for at in range(0, len(rows), 1000)]
    history = History(None, lambda: folder)
    archive(folder, "results", entries[:30])
    compaction.compact(folder, JOB, "results")
    archive(folder, "results", entries[30:], first=31)
    found = {curve["name"]: curve for curve in curves_of(history)}
    assert list(found) == ["loss", "val/loss", "odd", "own"]
    kept, lost, second = found["loss"]["lines"]
    assert [(line["attempt"], line["superseded"]) for line in (kept, lost, second)] == [(1, 0), (1, 1), (2, 0)]
    points = kept["points"] + lost["points"]
    assert limits.CURVE_POINTS / 2 <= len(points) <= limits.CURVE_POINTS
    assert (min(point[3] for point in points), max(point[4] for point in points), points[-1][0]) == (1, 1e6, 20_000)
    assert 15_000 <= kept["points"][-1][0] < 15_100
    assert second["points"] == [[15_001, 1.0, 2.0, 2.0, 2.0, 15_001, 0]]
    assert [point[5] for point in points if point[4] == 1e6] == [7777]
    assert (sum(point[6] for point in points), found["loss"]["last"], found["odd"]["last"]) == (1, 2.0, "NaN")
    assert [point[0] for point in found["val/loss"]["lines"][0]["points"]] == [5000, 10_000, 15_000]
    assert found["odd"]["lines"][0]["points"][0][2:] == [None] * 4 + [1]
    assert (found["own"]["rank"], found["own"]["axis"], found["own"]["lines"][0]["points"][0][0]) == (3, "step", 70)
    folder.delete(layout.summary(JOB, "results"))
    assert curves_of(history) == list(found.values())


def test_an_axis_that_does_not_tell_values_apart_gives_way_and_many_metrics_share_the_points(monkeypatch):
    monkeypatch.setattr(limits, "ALL_CURVES_POINTS", 4000)
    curves = Curves()
    for index in range(1, 301):
        curves.add(report(3 * index, by_epoch=1, epoch=index // 50))
        curves.add(report(3 * index + 1, resetting=1, step=index % 50))
        curves.add(report(3 * index + 2, rising=1, step=10 * min(index, 299)))
    ends = [(curve["axis"], curve["lines"][0]["points"][-1][0]) for curve in curves.view()]
    assert ends == [("report", 900), ("report", 901), ("step", 2990)]
    for index in range(1000, 1100):
        curves.add(report(index, rising=1, **dict.fromkeys(map(str, range(97)), 0)))
    points = [curve["lines"][0]["points"] for curve in curves.view()[2:]]
    assert all(20 <= len(each) <= 40 for each in points)
    assert points[0][0][0] < 200


def test_the_list_of_jobs_is_paged_newest_first_across_days(storage):
    moments = [1.8e9 + offset for offset in (0, 1e-6, 0.5, 0.5, 99, 101, 5000, 9e4, 2e5, 4e7, 4e7 + 1)]
    for number, moment in enumerate(moments):
        record = {"version": 1, "id": f"j/{number}", "spec": None, "state": "failed", "reason": ""}
        record |= {"submitted_at": moment, "finished_at": moment}
        storage.put(layout.job(record["id"], "record.json"), json.dumps(record).encode())
        storage.put(layout.unfinished("f", record["id"]) if number == 5 else layout.listing(record["id"], moment), b"")
    history, seen, place = History(None, lambda: storage), [], None
    while not seen or place:
        records, place = history.newest(2, place)
        seen += records
    assert [job["submitted_at"] for job in seen] == moments[::-1]
    assert len({job["id"] for job in seen}) == len(moments)


def test_a_real_jobs_long_feeds_are_compacted_and_its_pages_agree_with_them(cluster):
    old = run("pass")
    job = start(
        """
        for step in range(20_000):
            train.report({"loss": 1 / (step + 1), "step": step})
            print(step, "x" * 100)
        print("\\r10%\\r20%", end="", file=sys.stderr)
        wait_for("go")
        print("\\rlast", file=sys.stderr)
        """,
        workers=2,
    )
    storage, redis = open_storage(cluster.storage), cluster.redis.client
    until(lambda: summaries.load(storage, job.id, "log")["cursor"], "the log to be compacted")
    following = job.logs(1, follow=True, tail=1)
    until(lambda: next(job.logs(1, tail=1)).startswith("[rank 1] 19999 "))
    assert next(following).startswith("[rank 1] 19999 ")
    until(lambda: cli("logs", job.id, "--tail", 0).stderr == "[rank 0] 20%\n[rank 1] 20%\n", "the progress bars")
    Gate.open("go")
    assert list(following) == ["[rank 1] last"]
    job.result()
    until(
        lambda: not any(redis.hmget(keys.UNCOMPACTED, f"log/{job.id}", f"results/{job.id}")),
        "the feeds to be compacted",
    )
    assert summaries.load(storage, job.id, "results")["cursor"]
    redis.delete(*(keys.feed(feed, job.id) for feed in layout.FEEDS), keys.record(old.id))
    redis.zrem(keys.JOBS, old.id)

    everything = list(job.logs())
    assert len([line for line in everything if line.startswith("[rank")]) == 40_002
    assert cli("logs", job.id, "--tail", 3000).stdout.splitlines() == everything[-3000:]
    assert len(job.metrics()) == 40_000
    assert [rank["final"] for rank in job.profile()["ranks"]] == [True, True]
    assert fleet.get_job(job.id).trials()[0]["metrics"]["step"] == 19_999
    (curve,) = job._backend.results_summary(job.id)["curves"]
    story = [f"[fleet] {row['text']}" for row in job.why()["story"]]
    assert (curve["axis"], curve["lines"][0]["points"][-1][0], curve["lines"][0]["points"][0][4]) == ("step", 19_999, 1)
    assert story == [line for line in everything if line.startswith("[fleet]")]
    assert [each["id"] for each in json.loads(cli("jobs", "--last", 2, "--json").stdout)] == [old.id, job.id]
