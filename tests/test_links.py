"""The manual points only at things that exist, and leaves out none of the warnings."""

import ast
import re
from collections import Counter
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]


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
    paths = re.findall(r"`(?:python )?([\w./-]+(?:\.py|/[\w-]*))`", prose(ROOT / "docs/explanation/architecture.md"))
    assert "loop/fit.py" in paths
    assert [path for path in paths if not (ROOT / path).exists() and not (ROOT / "src/stretto" / path).exists()] == []


def texts_in(tree):
    return [node.value for node in ast.walk(tree) if isinstance(node, ast.Constant) and isinstance(node.value, str)]


def test_the_page_of_warnings_quotes_every_warning_and_no_other():
    first_column = re.findall(r"^\|[^|]*", prose(ROOT / "docs/reference/warnings.md"), re.MULTILINE)
    phrases = re.findall(r'"([^"]+)"', "".join(first_column))
    trees = {path: ast.parse(path.read_text("utf-8")) for path in ROOT.glob("src/**/*.py")}
    source = "\n".join(text for tree in trees.values() for text in texts_in(tree))
    assert [phrase for phrase in phrases if phrase not in source] == []

    unlisted, worded_by_callers = [], ("errors.py", "wrapping.py")
    calls = [(path, node) for path, tree in trees.items() for node in ast.walk(tree) if isinstance(node, ast.Call)]
    assert [path.name for path, call in calls if ast.unparse(call.func) == "warnings.warn"] == ["errors.py"]
    for path, call in calls:
        if ast.unparse(call.func) in ("warn", "_warn") and path.name not in worded_by_callers:
            own = "\n".join(texts_in(call))
            # A message that is put together elsewhere must be quoted from its module.
            text = own if len(own.split()) > 3 else "\n".join(texts_in(trees[path]))
            unlisted += [f"{path.name}:{call.lineno}"] * (not any(phrase in text for phrase in phrases))
    assert unlisted == []
