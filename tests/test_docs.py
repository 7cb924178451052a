"""Runs each page's Python blocks in order, in one namespace, in an empty folder."""

import re
import sys
import types
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
BLOCK = re.compile(r"^(?P<skip><!-- not run -->\n)?```python\n(?P<code>.*?)^```", re.MULTILINE | re.DOTALL)


def blocks(text):
    """The blocks to run, each padded so that a traceback gives its line in the page."""
    found = (match for match in BLOCK.finditer(text) if not match["skip"])
    return ["\n" * text.count("\n", 0, match.start("code")) + match["code"] for match in found]


PAGES = {
    page: code
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
    if (code := blocks(page.read_text(encoding="utf-8")))
}


def test_blocks_are_found_unless_marked():
    text = "```python\na\n```\n<!-- not run -->\n```python\nb\n```\n```sh\nc\n```\n```python\nd\n```\n"
    assert blocks(text) == ["\na\n", "\n" * 11 + "d\n"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # A real module, because dataclasses and pickle look classes up in theirs.
    module = types.ModuleType("documented_example")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    for code in PAGES[page]:
        exec(compile(code, page, "exec"), vars(module))
