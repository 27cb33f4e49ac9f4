"""What can be checked of the manual without a fleet."""

import re
import shlex

import pytest

from tests.manual.pages import PAGES, ROOT, blocks, commands
from tests.public.surface import every_command

FOLDERS = "fleet|workers|tests|examples|infra|benchmarks|scripts|docs"


def prose(path):
    return re.sub(r"```.*?```", "", path.read_text(), flags=re.DOTALL)


@pytest.mark.parametrize("page", PAGES)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for link in re.findall(r"\]\((?!https://)([^)\s]+)\)", prose(ROOT / page)):
        name, _, anchor = link.partition("#")
        target = (ROOT / page).parent / name if name else ROOT / page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-") for text in headings], link


@pytest.mark.parametrize("page", PAGES)
def test_every_file_that_is_named_exists(page):
    named = re.findall(rf"(?<=[`\s])(?:{FOLDERS})/[\w/.-]*\w(?![\w/.-]*=)", (ROOT / page).read_text())
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_no_page_has_a_merge_conflict():
    assert [page for page in PAGES if re.search(r"^(<{7}|>{7}) ", (ROOT / page).read_text(), re.MULTILINE)] == []


def test_every_module_that_the_architecture_names_without_its_folder_exists():
    modules = {path.name for top in ("fleet", "workers") for path in (ROOT / top).rglob("*.py")}
    assert set(re.findall(r"`(\w+\.py)`", prose(ROOT / "docs/architecture.md"))) - modules == set()


def test_what_contributing_names_is_in_the_files_that_it_names_beside_it():
    steps = re.findall(r"^\d\. (.*(?:\n +.*)*)", prose(ROOT / "CONTRIBUTING.md"), re.MULTILINE)
    assert len(steps) > 10
    for step in steps:
        source = "".join((ROOT / path).read_text() for path in re.findall(r"`([\w/]+\.py)`", step))
        if source:
            assert [name for name in re.findall(r"`@?(\w+)`", step) if name not in source] == [], step

    path, test = re.search(r"pytest (\S+) -k (\w+)", blocks("CONTRIBUTING.md", "sh")[0]).groups()
    assert f"def {test}(" in (ROOT / path).read_text()


def test_every_command_and_option_that_is_named_exists():
    known = every_command()
    checked = 0
    for page in PAGES:
        for line in (*commands(page), *re.findall(r"`(fleet [a-z][^`]*)`", prose(ROOT / page))):
            _, name, *words = shlex.split(re.split(r" -- | \S+\.py| \| |\$\(", line)[0])
            name = next((f"{name} {word}" for word in words[:1] if f"{name} {word}" in known), name)
            assert name in known, (page, line)
            flags = {flag for option in known[name].params for flag in (*option.opts, *option.secondary_opts)}
            assert set(re.findall(r"(?<![\w-])--[a-z-]+", " ".join(words))) <= {*flags, "--help"}, (page, line)
            checked += 1
    assert checked > 200


def test_the_readme_leads_to_an_index_of_every_page():
    assert "](docs/README.md)" in (ROOT / "README.md").read_text()
    listed = re.findall(r"\]\(([^)#]+)\)", (ROOT / "docs/README.md").read_text())
    assert {path.name for path in (ROOT / "docs").glob("*.md")} <= {"README.md", *listed}


def test_every_piece_of_python_compiles():
    for page in PAGES:
        for source in blocks(page, "py(?:thon)?"):
            compile("def _():\n" + "".join(f" {line}\n" for line in source.splitlines()), page, "exec")
