import subprocess
import sys

_HIDE_PANDAS = """
import sys
class NoPandas:
    def find_spec(self, name, *_):
        if name == "pandas":
            raise ModuleNotFoundError(name)
sys.meta_path.insert(0, NoPandas())
"""


def run_without_pandas(program):
    """What the program prints in an interpreter that cannot import pandas."""
    done = subprocess.run([sys.executable, "-c", _HIDE_PANDAS + program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout
