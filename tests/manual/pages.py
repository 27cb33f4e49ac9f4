"""The manual's pages, and the code in them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = sorted(str(path.relative_to(ROOT)) for path in (*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")))


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def commands(page):
    """Its lines that call `fleet`, less their comments and what is shown as optional."""
    lines = [line for block in blocks(page, "sh") for line in block.splitlines() if line.startswith("fleet ")]
    return [re.sub(r" +# .*| \[[^\]]*\](\.\.\.)?| &$", "", re.sub(r" +# .*", "", line)) for line in lines]
