"""Which states of a script's folder count as a whole save. The clock and the files are the test's own."""

import pytest

from workers.checkpoints.folders import Entry
from workers.checkpoints.saves import SaveDetector


class Folder:
    """Polls as a worker does, and remembers each state that it would have saved."""

    def __init__(self, restored=()):
        self.now, self.steps, self.open, self.kept = 100.0, 0, set(), []
        self.entries = {name: Entry(0, int(at * 1e9), int(at * 1e9), name) for at, name in enumerate(restored)}
        self.saves = SaveDetector(dict(self.entries))

    def write(self, name, step):
        self.now += 0.001
        self.entries[name.format(step)] = Entry(step, int(self.now * 1e9), int(self.now * 1e9), name.format(step))

    def wait(self, seconds, each_poll=lambda: None):
        for _ in range(round(seconds * 10)):
            self.now += 0.1
            each_poll()
            self.poll()

    def poll(self):
        self.saves.observe(dict(self.entries), self.now, self.steps)
        if self.saves.should_check(self.now, int(self.now * 1e9)):
            self.saves.check(self.open, self.now, self.steps)
        state = {name: entry.size for name, entry in self.saves.parts(self.entries).items()}
        if self.saves.is_settled(self.now) and state not in self.kept[-1:]:
            self.kept.append(state)


LAYOUTS = [
    ["model.pt", "optimizer.pt"],
    ["a", "b", "c"],
    ["shard0.pt", "shard1.pt", "shard2.pt"],
    ["model_{}.pt", "optimizer_{}.pt"],
    ["checkpoint-{}/model.safetensors", "checkpoint-{}/optimizer.pt", "latest"],
    ["step{}00/rank0.pt", "step{}00/rank1.pt", "step{}00/rank2.pt"],
]


@pytest.mark.parametrize("names", LAYOUTS, ids=" ".join)
@pytest.mark.parametrize(("pause_s", "training_s"), [(0, 1), (1, 1), (1.5, 0.8), (5, 20)])
def test_after_the_first_save_every_whole_one_is_kept_and_no_torn_one(names, pause_s, training_s):
    folder, whole = Folder(), []
    for step in range(1, 5):
        for name in names:
            folder.wait(pause_s if name != names[0] else 0)
            folder.write(name, step)
        whole.append({name: entry.size for name, entry in folder.entries.items()})
        folder.wait(training_s)
    folder.write(names[0], 5)
    folder.wait(4 * pause_s * len(names) + 15)
    assert folder.kept[folder.kept.index(whole[0]) :] == whole


@pytest.mark.parametrize("names", LAYOUTS, ids=" ".join)
def test_a_save_is_seen_to_be_torn_although_the_saves_before_it_passed_unseen(names):
    folder = Folder()
    for step in range(1, 4):
        for name in names:
            folder.write(name, step)
        folder.wait(1 if step == 1 else 0)
        folder.now += 1
    folder.write(names[0], 4)
    folder.wait(5)
    assert len(folder.kept) == 1


@pytest.mark.parametrize("name", ["shard{rank}.pt", "step{{}}00/rank{rank}.pt"])
def test_ranks_may_finish_their_shards_in_another_order_each_time(name):
    folder = Folder()
    for step, order in enumerate([(0, 1), (0, 1), (1, 0), (0, 1), (1, 0)], 1):
        for rank in order:
            folder.write(name.format(rank=rank), step), folder.wait(1)
    assert [sorted(state.values())[-2:] for state in folder.kept[1:]] == [[step, step] for step in range(1, 6)]


def test_a_restarted_script_is_held_to_the_save_that_it_was_given():
    folder = Folder(restored=["model.pt", "optimizer.pt"])
    folder.write("model.pt", 1), folder.wait(5)
    assert folder.kept == []
    folder.write("optimizer.pt", 1), folder.wait(1)
    assert folder.kept == [{"model.pt": 1, "optimizer.pt": 1}]


def test_settings_and_a_best_model_do_not_hold_up_the_saves_that_lack_them():
    folder = Folder()
    folder.write("config.json", 0)
    for step in range(1, 5):
        folder.write("last.pt", step)
        if step < 3:
            folder.write("best.pt", step)
        folder.wait(1)
    assert [state["last.pt"] for state in folder.kept] == [1, 2, 3, 4]


@pytest.mark.parametrize("sign", ["another save", "training", "time"])
def test_a_file_that_is_not_written_again_is_given_up_on(sign):
    folder = Folder()
    folder.write("model.pt", 1), folder.write("vocabulary", 1), folder.wait(1)
    folder.write("model.pt", 2), folder.wait(1)
    assert len(folder.kept) == 1
    if sign == "another save":
        folder.write("model.pt", 3)
    folder.steps += 2 if sign == "training" else 0
    folder.wait(15 if sign == "time" else 2)
    assert len(folder.kept) == 2


@pytest.mark.parametrize("name", ["metrics.csv", "status.json", "runs.db", "wandb/offline-run-1/files/config.yaml"])
@pytest.mark.parametrize("held_open", [False, True])
@pytest.mark.parametrize("pause_s", [0, 1])
def test_a_file_that_changes_at_every_step_does_not_hold_up_saves(name, held_open, pause_s):
    folder = Folder()
    folder.open = {name} if held_open else set()
    for step in range(1, 4):
        folder.wait(1.5, lambda: folder.write(name, 0))
        folder.write("model.pt", step), folder.wait(pause_s), folder.write("optimizer.pt", step)
    folder.wait(1.5, lambda: folder.write(name, 0))
    kept = {(state["model.pt"], state["optimizer.pt"]) for state in folder.kept if "optimizer.pt" in state}
    assert kept == {(1, 1), (2, 2), (3, 3)}


@pytest.mark.parametrize(("one", "other"), [("model.pt", "optimizer.pt"), ("a", "b")])
def test_a_script_that_saves_at_every_step_is_caught_between_two_saves(one, other):
    folder = Folder()
    for step in range(1, 40):
        folder.write(one, step), folder.write(other, step), folder.wait(0.2)
        if step == 2:
            folder.write("config.json", 0)
    assert folder.kept[-1][one] > 30
    assert all(state[one] == state[other] for state in folder.kept)


@pytest.mark.parametrize(("evaluating_ms", "training_ms"), [(150, 100), (100, 150), (300, 100), (40, 400), (200, 200)])
@pytest.mark.parametrize("poll_ms", [100, 130, 170])
def test_a_small_file_that_follows_the_model_at_every_step_is_kept_with_its_own_model(
    evaluating_ms, training_ms, poll_ms
):
    folder = Folder()
    for elapsed_ms in range(0, 30_000, 10):
        step, within_ms = divmod(elapsed_ms, evaluating_ms + training_ms)
        folder.now = 100 + elapsed_ms / 1000
        if within_ms in (0, evaluating_ms):
            folder.write("meta.json" if within_ms else "model.pt", step)
        if elapsed_ms % poll_ms == 0:
            folder.poll()
    assert len(folder.kept) > 1
    assert [state for state in folder.kept if state["model.pt"] != state.get("meta.json")] == []


def test_a_shard_that_stays_open_for_long_is_never_taken_for_a_trackers_file():
    folder = Folder()
    folder.open = {"shard0.pt"}
    folder.write("shard0.pt", 1), folder.wait(5), folder.write("shard1.pt", 1), folder.wait(60)
    assert (folder.kept, folder.saves.obstacle) == ([], "shard0.pt is open for writing")


def test_a_save_that_is_deleted_to_make_way_for_the_next_stays_the_latest():
    folder = Folder()
    folder.write("config.json", 0), folder.write("last/model.pt", 1), folder.wait(1)
    del folder.entries["last/model.pt"]
    folder.wait(5)
    assert len(folder.kept) == 1
