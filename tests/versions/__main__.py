"""Run the main paths on the lowest and the newest declared versions, and the GPU bundle on CPU ranks."""

import argparse
import subprocess
import sys

from fleet.system import versions
from tests.versions import environments

# Each file's tests, by the starts of their names. None stands for the whole file.
AT_BOTH_ENDS = {
    "integrations/test_transformers.py": ["a_finished_training", "ranks_that_share", "a_ray_program"],
    "integrations/test_lightning.py": ["a_killed_script", "pauses_and_step_checkpoints"],
    "workers/test_scripts.py": ["ddp_gives_the_same_weights", "exit_handlers_threads"],
    "train/test_child_processes.py": None,
    "train/test_state.py": ["a_killed_run_resumes", "a_state_of_the_first_format", "an_optimizer_over_two_models"],
    "train/test_state_kinds.py": ["every_kind_resumes"],
    "train/test_repeated_saves.py": None,
    "train/test_shard_reads.py": None,
    "resilience/test_memory_snapshots.py": ["a_pause_commits"],
    "train/test_ordinary_process.py": ["the_scripts_own_definitions"],
    "train/test_loader.py": ["a_kill_in_mid_epoch", "a_stream_with_a_state_of_its_own"],
    "train/test_loader_epoch_ends.py": None,
    "train/test_loader_restarts.py": None,
    "train/test_prefetchers.py": None,
    "train/recovery/test_replacing.py": ["a_rank_that_fails_anywhere"],
    "train/recovery/test_programs.py": ["the_program_recovers_live"],
    "train/recovery/test_loops.py": None,
    "launch/test_trial_recovery.py": ["a_trial_loses_no_step"],
    "data/test_loops.py": None,
    "data/test_values.py": None,
    "integrations/test_resumed_results.py": None,
    "coordinator/test_queue_submissions.py": ["a_task_sent_twice"],
    "coordinator/results/test_results.py": ["a_task_is_pending", "a_failure_has_the_root"],
    "coordinator/results/test_canvas.py": ["a_chain_passes", "a_group_and_a_chord", "success_calls_the_links"],
    "coordinator/results/test_cancelling.py": ["a_running_job_a_waiting_one"],
    "workers/test_sigterms.py": ["a_sigterm_from_outside", "a_job_may_stop", "a_script_sees_its_own"],
    "cli/test_commands.py": ["a_submitted_job_can_be", "a_job_file_runs", "a_terminal_shows"],
    "workers/test_hardware.py": None,
    "workers/test_nvml.py": None,
    "workers/test_drivers.py": None,
    "workers/test_working_set.py": None,
    "system/test_activity.py": None,
    "data/test_files.py": ["one_file_on_s3", "images_are_shuffled"],
    "data/formats/test_csv.py": ["a_file_as_people_save_it"],
    "data/formats/test_json.py": ["a_file_as_people_save_it"],
    "tune/test_searchers.py": ["optuna_continues", "optuna_takes_its_own", "optuna_weighs"],
    "operations/test_flower.py": ["each_task_ends"],
    "operations/test_tensorboard.py": ["a_sweep_has_a_run"],
    "versions/test_services.py": None,
}
IN_THE_MIDDLE = {
    "integrations/test_transformers.py": ["a_finished_training", "ranks_that_share"],
    "integrations/test_lightning.py": ["pauses_and_step_checkpoints"],
}
MAIN_PATHS = {
    "lowest": (environments.lowest, AT_BOTH_ENDS),
    "newest": (environments.newest, AT_BOTH_ENDS),
    "middle": (environments.middle, IN_THE_MIDDLE),
}
PARTS = (*MAIN_PATHS, "bundle")

_SHOW_VERSIONS = f"""
import platform
from importlib.metadata import version
from fleet.system import versions
found = {{name: version(name) for name in {sorted(versions.REQUIRED | versions.OPTIONAL)}}}
for name, number in {{"python": platform.python_version(), **found}}.items():
    versions.require(name, number)
    print(name, number)
"""


def node_ids(selection):
    for file, starts in selection.items():
        if starts is None:
            yield f"tests/{file}"
            continue
        lines = (environments.ROOT / "tests" / file).read_text().splitlines()
        for start in starts:
            names = [line[4:].partition("(")[0] for line in lines if line.startswith(f"def test_{start}")]
            assert names, f"tests/{file} has no test_{start}..."
            yield from (f"tests/{file}::{name}" for name in names)


def passes(part):
    python, tests, variables = sys.executable, ["tests/versions/test_gpu_bundle.py"], None
    if part in MAIN_PATHS:
        build, selection = MAIN_PATHS[part]
        tests, python = list(node_ids(selection)), build()
        variables = environments.variables(python)
        subprocess.run([python, "-c", _SHOW_VERSIONS], check=True)
    # An environment's first imports compile their modules, which can take minutes.
    command = [python, "-m", "pytest", "-q", "--timeout", "1800", *tests]
    return subprocess.run(command, cwd=environments.ROOT, env=variables).returncode == 0


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.versions", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; all by default")
    parts = parser.parse_args().parts or PARTS
    if unknown := set(parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)!r}; choose from {', '.join(PARTS)}")
    results = {}
    for part in parts:
        print(f"--- {part}", flush=True)
        results[part] = passes(part)
    for part, passed in results.items():
        print(f"{part}: {'passed' if passed else 'FAILED'}")
    sys.exit(0 if all(results.values()) else 1)


if __name__ == "__main__":
    main()
