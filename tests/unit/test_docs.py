"""The manual against the code: its links and the options that it names. `test_guides.py` runs its examples."""

import re
from pathlib import Path

import pytest

from nemo_rl.config.compose import SPELLINGS
from nemo_rl.config.run import ALGORITHMS
from nemo_rl.config.schema import options

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text(encoding="utf-8"))


def anchors(page):
    return {
        re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", prose(page))
    }


@each_page
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", re.sub("`[^`]*`", "", prose(page))):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{file}#{anchor}"


@each_page
def test_the_rows_of_a_table_have_equally_many_cells(page):
    for table in re.findall(r"(?m)(?:^\|.*\n)+", prose(page)):
        header, *rows = table.replace("\\|", "").splitlines()
        assert [row for row in rows if row.count("|") != header.count("|")] == []


def test_the_readme_names_every_page():
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text(encoding="utf-8")] == []


@pytest.mark.parametrize("page", [page for page in PAGES if not page.name.startswith("from_")], ids=lambda p: p.name)
def test_named_options_exist(page):
    keys = {re.sub(rf"^({'|'.join(ALGORITHMS)})\.", "ALGO.", key) for key, _ in options()} | dict(options()).keys()
    keys |= {*SPELLINGS, "policy.mixed_precision", "ALGO.mixed_precision"}
    sections = "|".join({key.partition(".")[0] for key in keys if "." in key})
    named = re.findall(rf"`((?:{sections})(?:\.[a-z_0-9]+)+)(?<!\.py)(?<!\.yaml)(?<!\.json)[`=]", prose(page))
    assert [n for n in named if not any(f"{n}.".startswith(f"{k}.") or k.startswith(f"{n}.") for k in keys)] == []
