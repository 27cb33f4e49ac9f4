"""Pipelines from the CLI and Python: jobs that wait for others, and take their outputs and checkpoints."""

import os
from pathlib import Path

import pytest

import fleet
from fleet import train
from fleet.model.errors import SpecError
from tests.harness import Gate, cli, log_of, reported, run, script, start, until

LONG = 90


def test_a_whole_pipeline_is_submitted_before_its_first_step_has_ended(cluster):
    prepare = start("wait_for('go'); Path('rows').mkdir(); Path('rows/a').write_text('1 2')", name="prepare")
    training = """
        assert Path("data/rows/a").read_text() == "1 2" and not Path("data/stale").exists()
        if ATTEMPT == 1: os._exit(1)
        for score in (1, 3, 2): save({"score": score}, {"w": score})
    """
    script("", "data/stale")
    trained = start(training, input="prepare:data", checkpoint_score="score", name="trained", max_failures=1, workers=2)
    evaluated = start("Path('score').write_text(load('w'))", after="trained", start_from="trained:best")
    submit = ("submit", "--input", f"{evaluated.id}:in/report", "--", "cp", "in/report/score", "published")
    published = fleet.get_job(cli(*submit).stdout.strip())
    alert = fleet.get_job(cli("submit", "--after-failure", published.id, "--", "true").stdout.strip())
    tidy = fleet.get_job(cli("submit", "--after-any", alert.id, "--", "true").stdout.strip())
    until(lambda: tidy.status()["reason"] == f"waiting for {alert.id} to end")
    assert alert.status()["reason"] == f"waiting for {published.id} to fail"
    start("pass", name="trained").wait(LONG)  # A newer job of that name changes nothing.
    Gate.open("go")
    assert [job.wait(LONG) for job in (prepare, trained, evaluated, published, alert, tidy)] == [
        *["succeeded"] * 4, "cancelled", "succeeded",
    ], log_of(trained)  # fmt: skip
    assert alert.status()["reason"] == f"not needed, since {published.id} did not fail"
    assert evaluated.status()["spec"]["start_from"] == trained.checkpoint("best").path
    published.download("result")
    assert {path.name: path.read_text() for path in Path("result/outputs").iterdir()} == {"published": "3"}


def test_a_step_on_failure_runs_once_any_of_its_jobs_has_failed_even_long_ago(cluster):
    slow, failing = start("wait_for('never')"), start("wait_for('go'); 1 / 0")
    dependent = start("pass", input=f"{failing.id}:data")
    alert, tidy = start("pass", after_failure=[slow, dependent]), start("pass", after_any=failing)
    Gate.open("go")
    assert [job.wait(LONG) for job in (dependent, alert, tidy)] == ["failed", "succeeded", "succeeded"]
    run("pass", after_failure=failing, after_any=dependent)
    run("pass", "cancelled", after_failure=alert)
    slow.cancel()
    run("pass", "cancelled", after_failure=slow)


def test_a_runs_folder_that_does_not_exist_yet_is_resolved_when_the_job_starts(cluster):
    runs = f"{cluster.storage}-{os.urandom(4).hex()}"
    first = start("wait_for('go'); save({}, {'w': 1}); save({}, {'w': 2})", name="run", storage_path=runs)
    second = start("train.report({'w': load('w')})", after=first, start_from=f"{runs}/run")
    Gate.open("go")
    assert (second.wait(LONG), reported(second)) == ("succeeded", [{"w": "2"}])


def test_a_predecessor_that_saves_nothing_fails_the_job_that_would_start_from_it(cluster):
    first = start("wait_for('go')")
    second = start("pass", after=first, start_from=first)
    Gate.open("go")
    assert (second.wait(LONG), second.status()["attempts"]) == ("failed", [])
    assert "has no checkpoints" in second.status()["reason"]


def test_a_job_that_another_still_needs_cannot_be_removed(cluster):
    source, gate = run("Path('a').touch(); save({}, {'w': 1})"), start("wait_for('never')")
    for options in ({"input": f"{source.id}:data"}, {"start_from": source}):
        later = start("pass", after=gate, **options)
        refused = cli("rm", source.id, code=1)
        assert later.id in refused.stdout + refused.stderr
        cli("gc", source.id, code=None)
        assert len(source.checkpoints()) == 1
        later.cancel()
        later.wait(LONG)


def test_an_input_keeps_its_programs_runnable_and_replaces_what_the_code_has_in_its_way(cluster):
    source = run("os.mkdir('bin'); Path('bin/tool').write_text('#!/bin/sh\\necho ran'); os.chmod('bin/tool', 0o755)")
    script("", "bin/stale"), script("", "in")
    run("assert os.listdir('bin') == ['tool'] and os.system('bin/tool') == 0", input=f"{source.id}:.")
    run("assert os.system('in/tools/bin/tool') == 0", input=f"{source.id}:in/tools")


def test_a_trainer_takes_inputs_too(cluster):
    source = run("Path('a').write_text('rows')")
    config = train.RunConfig(input=[f"{source.id}:data"])
    trainer = train.DataParallelTrainer(lambda: Path("data/a").read_text(), run_config=config)
    assert trainer.fit().return_value == "rows"


def test_what_cannot_work_is_refused_at_submission(cluster):
    waiting = start("wait_for('never')")
    causes = [
        ({"input": "data"}, "should be JOB:PATH"),
        ({"input": f"{waiting.id}:../data"}, "should be JOB:PATH"),
        ({"input": [f"{waiting.id}:data", f"{waiting.id}:data/more"]}, "overlap"),
        ({"input": "absent:data"}, "input: there is no job 'absent'"),
        ({"after_any": "absent"}, "after_any: there is no job 'absent'"),
        ({"after": waiting, "after_failure": waiting}, "two different endings"),
        ({"after": waiting, "start_from": "absent"}, "no job has that id or name"),
        ({"after": waiting, "start_from": f"{waiting.id}:best"}, "has no checkpoint score"),
    ]
    for options, cause in causes:
        with pytest.raises(SpecError, match=cause):
            start("pass", **options)


def test_on_the_local_fleet_the_files_of_a_job_that_ran_in_place_are_an_input_too():
    prepare = start("wait_for('go'); Path('rows').write_text('1 2')")
    second = start("train.report({'rows': Path('data/rows').read_text()})", input=f"{prepare.id}:data")
    Gate.open("go")
    assert (second.wait(LONG), reported(second)) == ("succeeded", [{"rows": "1 2"}]), log_of(second)
    assert (second.download("result"), Path("data").exists()) == ([], False)


EVALUATE = """
import os, pathlib
from fleet import train
train.report({"w": pathlib.Path(train.get_checkpoint().path, "w").read_text(), "word": os.environ["WORD"]})
assert not os.path.exists("litter") or os.environ["IN_PLACE"]
"""


@pytest.mark.parametrize("shared", [True, False])
def test_a_training_script_has_each_checkpoint_evaluated_although_it_keeps_only_the_last(shared, request):
    if shared:
        request.getfixturevalue("cluster")
    script(EVALUATE, "evaluate.py")
    source = """
        import fleet
        Path("litter").touch()
        for step in range(3):
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "w" if RANK == 0 else "other").write_text(str(step))
                train.report({}, checkpoint := train.Checkpoint.from_directory(folder))
                if RANK == 0:
                    named = [checkpoint, os.environ["FLEET_JOB_ID"], train.get_checkpoint()][step]
                    train.log({"job": fleet.submit("evaluate.py", start_from=named).id})
        """
    env = {"WORD": "inherited", "IN_PLACE": "" if shared else "yes"}
    job = run(source, workers=2, keep_checkpoints=1, env=env)
    evaluations = [fleet.get_job(row["job"]) for row in reported(job) if "job" in row]
    assert [each.result(LONG).metrics for each in evaluations] == [{"w": str(n), "word": "inherited"} for n in range(3)]


def test_an_evaluation_waits_for_the_other_ranks_parts_and_fails_if_they_never_come(cluster):
    source = """
        import fleet
        for step in ("first", "second"):
            if RANK: wait_for(step)
            save({}, {f"part{RANK}": step})
            if RANK == 0: train.log({"job": fleet.submit("true", start_from=os.environ["FLEET_JOB_ID"]).id})
        wait_for("never")
    """
    job = start(source, workers=2)
    rows = until(lambda: len(found := [row["job"] for row in reported(job) if "job" in row]) == 2 and found)
    first, second = map(fleet.get_job, rows)
    until(lambda: first.status()["reason"] == "waiting for the checkpoint to start from")
    Gate.open("first")
    assert first.wait(LONG) == "succeeded"
    assert first.status()["spec"]["start_from"] == job.checkpoint().path
    job.cancel()
    assert (second.wait(LONG), "was never committed" in second.status()["reason"]) == ("failed", True)


def test_a_rank_can_use_the_command_line_for_jobs_but_not_for_nodes(cluster):
    source = """
        import subprocess
        Path("made.py").write_text("print('made at run time')")
        assert "made at run time" in subprocess.check_output(["fleet", "run", "made.py"], text=True)
        refused = subprocess.run(["fleet", "drain", "b"], capture_output=True, text=True)
        assert "may not call drain" in refused.stderr, refused
    """
    run(source)
