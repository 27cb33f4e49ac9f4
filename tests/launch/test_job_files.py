"""Job files as people write them, and what is said of their mistakes."""

import json
import re
from pathlib import Path

import jsonschema
import pytest
import yaml

import fleet
from fleet.launch import submitting, sweep_components
from fleet.launch.schema import job_schema
from fleet.model.errors import SpecError
from fleet.tune.schedulers import ASHAScheduler
from tests.harness import cli, log_of, script

ROOT = Path(__file__).parents[2]
MANUAL = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/job-files.md").read_text(), re.DOTALL)
SWEEP = "command: [echo]\nsweep:\n  metric: m\n  mode: max\n"


def resolved(text, *assignments, name="job.yaml", **options):
    return submitting.read(script(text, name), options, assignments).resolved()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("command: [a]\n\nworkres: 2", "job.yaml, line 3: unknown key 'workres' (did you mean 'workers'?)"),
        ("command: [a]\nworkers: 1\nworkers: 2", "line 3: the key 'workers' is repeated"),
        ("command: [a]\nworkers: 0", "line 2: workers: should be greater than or equal to 1"),
        ("command: [a]\nenv:\n  A: 1\n  B: [2]", "line 4: env.B: should be a valid string"),
        ("command: [a]\nhang_timeout_s: 5 parsecs", "line 2: hang_timeout_s: should be a number of seconds, or a time"),
        ("workers: 1\ncommand: absent.py", "line 2: there is no script absent.py"),
        ("command: [a]\npip: absent.txt", "line 2: cannot read the requirements in"),
        ("command: [a]\ntrial: {}", "unknown key 'trial'"),
        ("command: [a]\nenv:\n  A: 1\n\tB: 2", "line 4: this line has a tab"),
        ("Try this:\n```yaml\ncommand: [a]\n```", "line 2: this is a Markdown code fence"),
        ("command: [a]\nwork\u200bers: 2", "line 2: this line has an invisible character (U+200B)"),
        ("command: [a]\nresume: true", "line 2: resume continues the run at STORAGE_PATH/NAME"),
        (SWEEP + "name: a\nstorage_path: b\nresume: true", "line 7: resume is not for sweeps"),
        (SWEEP + "checkpoint_score: loss", "line 5: checkpoints are ranked by 'loss' with no order"),
        ("command: [a\n", "line 2"),
        ("command: echo a > out.log", "line 1: command: no shell runs the command, so > would be an argument"),
        ("command: |\n  cd a\n  echo b", "it is one command"),
        ("command: [a]\ngpus: 1", "(did you mean 'gpus_per_worker'?)"),
        ("command: [a]\npip: [dist/a.whl]", "depends on a local file"),
        (SWEEP + "  space: {a: {grid: [1, 2]}}", "(did you mean 'grid_search'?)"),
        (SWEEP + "  space: {a: {uniform: [1, 2], q: 1}}", "sweep.space.a.uniform should be the only key"),
        ("command: SEED=1 echo a", "set SEED in env"),
        ("- a", "should hold keys and values"),
        ("workers: 2", "a job needs one command"),
        ("command: [a]\nversion: 2", "upgrade Fleet"),
        ("command: !!python/object/apply:os.getcwd []", "line 1"),
        ("command: " + "[" * 51 + "]" * 51, "line 1: it is nested over 50 deep"),
        ("command: &a [*a]", "nested over 50 deep"),
        ("x-0: &a0 [1, 1]\n" + "".join(f"x-{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)), "100000 values"),
        (SWEEP + "  num_sample: 3", "line 5: unknown key 'sweep.num_sample' (did you mean 'num_samples'?)"),
        (SWEEP + "  space:\n    a: {logunifrom: [1, 2]}", "line 6: unknown key 'sweep.space.a.logunifrom' (did you"),
        (SWEEP + "  space:\n    a: 1\n    b: {uniform: [2, 1]}", "line 7: sweep.space.b.uniform: "),
        (SWEEP + "  scheduler:\n    type: asha\n    maxt: 3", "line 7: unknown key 'sweep.scheduler.maxt' (did you"),
        (SWEEP + "  scheduler: ahsa", "line 5: sweep.scheduler: its type should be one of fifo, asha"),
        (SWEEP + "  searcher: absent:Searcher", "line 5: sweep.searcher.type: No module named 'absent'"),
        (SWEEP + "  searcher: collections:Counter", "must be an instance of Searcher"),
        ("command: echo {b}\nsweep: {space: {a: 1}}", "the command has {b}, but the parameters are a"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_mistake_is_named_with_its_line(text, message):
    with pytest.raises(SpecError, match=re.escape(message)):
        resolved(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{\n\t"command": ["a"],\n\t"workres": 2\n}', "line 3: unknown key 'workres'"),
        ('{"command": ["a"],\n"workers": 1,\n"workers": 2}', "line 3: the key 'workers' is repeated"),
        ('{"command": ["a"],\n}', "line 2: "),
    ],
)
def test_so_is_one_in_json(text, message):
    with pytest.raises(SpecError, match=f"job.json, {message}"):
        resolved(text, name="job.json")


def test_values_mean_what_they_look_like_and_words_stay_as_typed():
    job = resolved("""
        x-shared: &shared {A: 1.10, B: no}
        command: [echo, 010, 1e-3, {a}]
        env: {<<: *shared, C: 010}
        memory_per_worker: 4GiB
        hang_timeout_s: 1h30m
        sweep:
          time_budget_s: 90s
          space: {a: 1e-3, b: .0001, c: '1e-3', d: no, e: True, f: 1_000, g: 010, h: [1.10, null], i: 1.2.3}
    """)
    assert job["command"] == ["echo", "010", "1e-3", "{a}"]
    assert job["env"] == {"A": "1.10", "B": "no", "C": "010"}
    assert (job["memory_per_worker"], job["hang_timeout_s"], job["sweep"]["time_budget_s"]) == (4 << 30, 5400, 90)
    expected = [0.001, 0.0001, "1e-3", "no", True, 1000, "010", [1.1, None], "1.2.3"]
    assert list(job["sweep"]["space"].values()) == expected


@pytest.mark.parametrize("style", ["|", ">", ""])
def test_a_command_may_go_over_lines_as_in_a_shell_script(style):
    text = f"command: {style}\n  echo '>' a\\ b \\\n    --lr 1 \\\n  c"
    assert resolved(text)["command"] == ["echo", ">", "a b", "--lr", "1", "c"]


PLAIN = "command: echo a\nname: 'one\u00a0word'\nenv:\n  A: b\n"


@pytest.mark.parametrize(
    "text",
    [
        f"```yaml\n{PLAIN}```\n",
        PLAIN.replace(" ", "\u00a0"),
        PLAIN.replace("  ", "\t"),
        PLAIN.replace(": ", ":\t").replace("b\n", "b\t\n"),
    ],
    ids=["fence", "no-break spaces", "indented by tabs", "separated by tabs"],
)
def test_a_file_that_was_pasted_from_a_page_means_what_it_shows(text):
    job = resolved(text)
    assert (job["command"], job["name"], job["env"]) == (["echo", "a"], "one\u00a0word", {"A": "b"})


def test_a_quoted_number_is_a_number_wherever_only_a_number_will_do():
    text = 'command: [echo]\nsweep:\n  space: {a: {uniform: ["1e-3", "1"]}, b: "9"}\n'
    text += '  scheduler: {type: asha, metric: "1", mode: max, max_t: "9", promote: "false"}'
    sweep = submitting.read(script(text, "job.yaml"), {}).sweep
    scheduler, space = sweep_components.build("scheduler", sweep.scheduler, ()), sweep_components.space(sweep.space, ())
    assert vars(scheduler) == vars(ASHAScheduler(metric="1", mode="max", max_t=9, promote=False))
    assert (space["a"].lower, space["a"].upper, space["b"]) == (0.001, 1, "9")


@pytest.mark.parametrize(("order", "expected"), [("", "min"), ("checkpoint_order: max", "max")])
def test_a_sweeps_checkpoints_are_ranked_as_its_trials_are_unless_the_file_says_otherwise(cluster, order, expected):
    text = f"command: 'true'\ncheckpoint_score: loss\nsweep: {{metric: loss, mode: min}}\n{order}"
    assert fleet.submit(script(text, "job.yaml")).status()["spec"]["checkpoint_order"] == expected


def test_set_wins_over_the_file_and_an_option_over_both():
    text = "x-e: &e {A: 1}\ncommand: [echo, a]\nenv: *e\nlabel_selector: *e\nworkers: 2\npriority: 5\nmax_failures: 1"
    job = resolved(text, "workers=3", "env.A=a=b: c", "command.1=b", "priority=null", "max_failures=2", max_failures=4)
    assert (job["workers"], job["priority"], job["max_failures"], job["command"]) == (3, 0, 4, ["echo", "b"])
    assert (job["env"], job["label_selector"]) == ({"A": "a=b: c"}, {"A": "1"})
    assert resolved(text, "env.A=null")["env"] == {}
    with pytest.raises(SpecError, match=r"^workers: should be greater"):
        resolved(text, "workers=0")
    with pytest.raises(SpecError, match="--set takes KEY=VALUE"):
        resolved(text, "workers")


def test_the_published_schema_is_current_and_agrees_with_the_reader():
    schema = json.loads((ROOT / "docs/job.schema.json").read_text())
    assert schema == job_schema() == json.loads(cli("schema").stdout), "run `fleet schema > docs/job.schema.json`"
    script("pass")
    for text in MANUAL:
        jsonschema.validate(yaml.safe_load(text), schema)
        jsonschema.validate(resolved(text), schema)
    for wrong in ({"workres": 1}, {"workers": 0}, {"sweep": {"scheduler": {"type": "asha", "maxt": 1}}}):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate({"command": "a", **wrong}, schema)


def test_run_and_wait_both_fail_for_a_sweep_whose_trials_all_failed(cluster):
    text = "name: doomed\ncommand: ['false', '{x}']\nsweep: {metric: m, mode: max, space: {x: {grid_search: [1]}}}\n"
    assert "every trial failed" in cli("run", script(text, "job.yaml"), code=1).stderr
    assert "every trial failed" in cli("wait", "doomed", code=1).stderr


def test_the_manuals_sweep_runs_with_a_callback_from_beside_its_file(cluster):
    script(
        """
        import sys
        from fleet import tune
        for step in range(99):
            tune.report(loss=float(sys.argv[2]) * int(sys.argv[4]))
        """,
        "project/train.py",
    )
    script(
        """
        from fleet import tune
        class Count(tune.Callback):
            def __init__(self, word):
                self.word = word
            def on_experiment_end(self, trials, **info):
                print(len(trials), self.word)
        """,
        "project/hooks.py",
    )
    sets = ["--set", "sweep.num_samples=2", "--set", "sweep.callbacks=[{type: 'hooks:Count', word: ended}]"]
    shown = cli("run", *sets, script(MANUAL[1], "project/job.yaml"))
    job = fleet.get_job("search")
    assert "4 ended" in shown.stdout, log_of(job)
    for trial in job.trials():
        config = trial["config"]
        assert (trial["metrics"]["loss"], config["optimizer"]["momentum"]) == (
            config["optimizer"]["lr"] * config["width"],
            0.9,
        )
    assert max(trial["metrics"]["training_iteration"] for trial in job.trials()) == 9
