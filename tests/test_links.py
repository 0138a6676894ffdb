"""The manual points only at things that exist, and leaves out none of the Trainer's arguments or warnings."""

import ast
import inspect
import re
from collections import Counter
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

from stretto import Trainer

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def prose(page):
    return re.sub(r"^ *```.*?^ *```$", "", page.read_text("utf-8"), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """The anchors that GitHub gives the headings. A repeat gets a number."""
    headings = re.findall(r"^#+ +(.*?) *$", prose(page), re.MULTILINE)
    counts = Counter(re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings)
    return {f"{anchor}-{index}" if index else anchor for anchor, count in counts.items() for index in range(count)}


def broken_links(page):
    text = re.sub(r"`[^`\n]*`", "code", prose(page))
    for link in re.findall(r'(?:\]\(|(?:src|href)=")([^)"\s]+)', text):
        parts = urlsplit(link)
        target = page.parent / unquote(parts.path) if parts.path else page
        if not parts.scheme and not (target.exists() and (not parts.fragment or parts.fragment in anchors(target))):
            yield link


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_every_relative_link_resolves(page):
    assert list(broken_links(page)) == []


def test_a_missing_file_or_heading_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# The `a_b` of it?\n```\n# Code\n```\n[a](page.md#the-a_b-of-it) [b](#code) ![c](gone.png)\n")
    assert list(broken_links(page)) == ["#code", "gone.png"]


def test_the_files_that_the_architecture_page_names_exist():
    paths = re.findall(r"`(?:python )?([\w./-]+(?:\.py|/[\w-]*))`", prose(ROOT / "docs/architecture.md"))
    assert "loop/fit.py" in paths
    assert [path for path in paths if not (ROOT / path).exists() and not (ROOT / "src/stretto" / path).exists()] == []


def test_the_table_of_arguments_has_every_one():
    table = prose(ROOT / "docs/training.md").partition("| Argument | Meaning |")[2].partition("\n\n")[0]
    listed = [name for row in table.strip().splitlines() for name in re.findall(r"`(\w+)", row.split("|")[1])]
    assert sorted(listed) == sorted(inspect.signature(Trainer).parameters)


def test_the_page_of_warnings_quotes_the_source_and_every_module_that_warns():
    phrases = re.findall(r'"([^"]+)"', "".join(re.findall(r"^\|[^|]*", prose(ROOT / "docs/warnings.md"), re.MULTILINE)))
    texts, warns, worded_by_callers = {}, [], ("errors.py", "wrapping.py")
    for path in ROOT.glob("src/**/*.py"):
        source = path.read_text("utf-8")
        texts[path] = [str(node.value) for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Constant)]
        warns += [path] * (bool(re.search(r"\bwarn\(", source)) and path.name not in worded_by_callers)
    quoted = {phrase: {path for path in texts if any(phrase in text for text in texts[path])} for phrase in phrases}

    assert [phrase for phrase, paths in quoted.items() if not paths] == []
    assert warns and set(warns) - set().union(*quoted.values()) == set()
