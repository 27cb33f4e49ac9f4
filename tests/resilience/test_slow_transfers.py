"""A real job on storage that is slow and fails."""

import collections
import re
import time

from tests.harness import run


def test_a_save_and_a_resume_that_outlast_the_timeout_survive_a_failure_and_repeat_nothing(new_cluster, s3, proxy):
    own = new_cluster(s3.prefix(), FLEET_STORAGE_TIMEOUT_S=3).start("a")
    seen = collections.Counter()

    def slow_and_then_failing(method, path):
        if method in ("PUT", "GET") and (name := re.search(r"/(file\d\d)$", path)):
            seen[method, name[1]] += 1
            if name[1] == "file39":
                return 503 if seen[method, name[1]] <= 3 else None
            time.sleep(1)
        return None

    proxy.rule = slow_and_then_failing
    saved = run("save({}, {f'file{n:02}': os.urandom(1100_000) for n in range(40)})")
    own.workers["a"].stop()
    own.add_worker("b", FLEET_HOME=own.folder / "empty")
    run("assert len(os.listdir(train.get_checkpoint().path)) >= 40", start_from=saved.checkpoints()[0]["path"])
    assert seen == {(method, f"file{n:02}"): 4 if n == 39 else 1 for method in ("PUT", "GET") for n in range(40)}
