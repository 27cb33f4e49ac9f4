import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_readmes_program_trains_and_saves(cluster):
    names = {"__name__": "__main__"}
    exec(re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[0], names)
    assert names["result"].metrics["step"] == 20
    assert names["result"].checkpoint
