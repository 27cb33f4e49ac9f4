"""Seeing a loop's `continue` leaves no trace function behind, and takes none away from a debugger."""

import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from fleet.system.activity import ContinueDetector, variables

# As in Fleet's own modules, so that the frames of this loader do not count as the program's.
LOADER = {"__package__": "fleet", "ContinueDetector": ContinueDetector}
exec(
    """
def batches(detectors):
    for batch in range(3):
        with ContinueDetector() as detector:
            detectors.append(detector)
            yield batch
""",
    LOADER,
)
batches = LOADER["batches"]


@pytest.fixture(autouse=True)
def _untraced():
    before = sys.gettrace()
    sys.settrace(None)
    yield
    sys.settrace(before)


def debugger(*_):
    return debugger


def skip_one(loader):
    used = []
    for number, batch in enumerate(loader):
        if number < 1:
            continue
        used.append(batch)


def test_loaders_that_one_loop_reads_together_all_see_its_continue():
    first, second = [], []
    skip_one(zip(batches(first), batches(second), strict=True))
    assert [each.continued for each in first] == [each.continued for each in second] == [True, False, False]
    assert not any(each.may_have_missed_it for each in first + second)
    assert (sys.gettrace(), sys._getframe().f_trace) == (None, None)


@pytest.mark.parametrize("source", ["loader", "progress_bar(loader)"])
@pytest.mark.parametrize(
    ("body", "skips"),
    [
        (["if batch < 1: continue", "abs(0.5)"], True),
        (["if batch < 1:", "    continue", "abs(0.5)"], True),
        (["if batch % 2: continue", "abs(0.5)"], False),
        (["if batch < 1: abs(0.5)"], False),
        (["if batch > 9:", "    break"], False),
    ],
)
def test_a_continue_is_seen_on_its_guards_line_and_through_a_wrapper(source, body, skips):
    def progress_bar(items):
        for count, item in enumerate(items):
            yield item
            str(count)

    detectors = []
    loop = "\n    ".join([f"for batch in {source}:", *body])
    exec(loop, {"loader": batches(detectors), "progress_bar": progress_bar})
    assert [each.continued for each in detectors] == [skips, False, False]


def test_a_continue_is_seen_in_a_loop_that_calls_next_and_not_in_a_loop_over_one_batch():
    detectors, step = [], 0
    loader = batches(detectors)
    while step < 3:
        step += 1
        batch = next(loader)
        if batch < 1:
            continue
        for row in range(2):
            if row > 0:
                continue
            str(row)
    loader.close()
    assert [each.continued for each in detectors] == [True, False, False]


def test_tracing_ends_when_the_program_leaves_its_loop_open():
    def program():
        next(loader := batches([]))
        return loader, sys.gettrace()

    runner = {"__package__": "fleet", "program": program}
    exec("loader, during = program()", runner)
    assert runner["during"] is not None
    assert sys.gettrace() is None


def test_tracing_ends_when_another_thread_closes_the_loader():
    next(loader := batches([]))
    with ThreadPoolExecutor(1) as thread:
        thread.submit(loader.close).result()
    assert sys.gettrace() is None


def test_a_debugger_keeps_its_trace_functions_and_a_missed_continue_is_admitted():
    detectors, frame = [], sys._getframe()
    for _ in batches(detectors):
        frame.f_trace = debugger  # As `breakpoint()` does.
        sys.settrace(debugger)
    assert (sys.gettrace(), frame.f_trace) == (debugger, debugger)
    assert not detectors[0].may_have_missed_it
    skip_one(batches(detectors))
    assert detectors[-1].may_have_missed_it


def test_looking_at_a_functions_variables_keeps_none_alive_and_takes_none_away():
    def without_locals():
        batch = {1}
        reference = weakref.ref(batch)
        found = "batch" in dict(variables([sys._getframe()]))
        del batch
        return found, reference()

    def with_locals(rate=0.1):
        options = locals()
        variables([sys._getframe()])
        return options["rate"]

    assert (without_locals(), with_locals()) == ((True, None), 0.1)


RACE = """
import gc, threading, time
from fleet.system import activity

def descend(depth, epoch=3):
    time.sleep(0)
    return depth and descend(depth - 1)

def look():
    while len(found) < 200:  # Until the main thread first descends, there is no epoch to find.
        if (epoch := activity.script_epoch()) is not None:
            found.append(epoch)

found = []
gc.callbacks.append(lambda *_: time.sleep(0))  # As a finalizer that closes a file would, it lets other threads run.
gc.set_threshold(1)
(looker := threading.Thread(target=look)).start()
while looker.is_alive():
    descend(400)
assert found == [3] * 200 and gc.isenabled()
"""


def test_a_prefetching_thread_reads_the_epoch_while_the_main_thread_returns_from_its_frames():
    assert subprocess.run([sys.executable, "-c", RACE]).returncode == 0
