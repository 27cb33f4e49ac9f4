import subprocess
import sys

from tests.public import surface


def test_the_frameworks_public_names_and_signatures_are_those_that_were_pinned():
    # In a process of its own, since importing them changes the frameworks' trainers.
    code = "from tests.public.surface import *; check('frameworks.txt', of_modules(FRAMEWORKS))"
    done = subprocess.run([sys.executable, "-c", code], cwd=surface.ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
