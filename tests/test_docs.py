"""Runs each page's Python blocks in order, in one namespace, in an empty folder, and follows its links."""

import importlib
import inspect
import re
import sys
import types
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
BLOCK = re.compile(r"^(?P<skip><!-- not run -->\n)?```python\n(?P<code>.*?)^```", re.MULTILINE | re.DOTALL)
FENCED = re.compile(r"^```.*?^```", re.MULTILINE | re.DOTALL)
TEXTS = {
    page: page.read_text(encoding="utf-8")
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
}


def blocks(text):
    """The blocks to run, each padded so that a traceback gives its line in the page."""
    found = (match for match in BLOCK.finditer(text) if not match["skip"])
    return ["\n" * text.count("\n", 0, match.start("code")) + match["code"] for match in found]


def links(text):
    """The file and the anchor of each relative link and image."""
    prose = re.sub(r"`[^`\n]*`", "", FENCED.sub("", text))
    targets = re.findall(r'(?:\]\(|src=")([^)"\s]+)', prose)
    return [tuple(target.partition("#")[::2]) for target in targets if "://" not in target]


def anchors(text):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", text), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


PAGES = {page: code for page, text in TEXTS.items() if (code := blocks(text))}


def test_links_and_anchors_are_found_outside_code():
    text = '# `A(b)`, c_d\n[`x`](a.md#b) `f[0](g)` [y](https://z) <img src="i.png">\n'
    text += "```\n# e [](f)\n```\n[z](#c)"
    assert links(text) == [("a.md", "b"), ("i.png", ""), ("", "c")]
    assert anchors(text) == {"ab-c_d"}


def test_every_link_resolves():
    def resolves(target, anchor):
        return target.exists() and (not anchor or anchor in anchors(TEXTS[target]))

    broken = [
        f"{page.name}: {file}#{anchor}"
        for page, text in TEXTS.items()
        for file, anchor in links(text)
        if not resolves((page.parent / file).resolve() if file else page, anchor)
    ]
    assert broken == []


def test_the_readme_leads_to_every_page():
    readme, *pages = TEXTS
    assert set(pages) - {ROOT / file for file, _ in links(TEXTS[readme])} == set()


@pytest.mark.parametrize(
    "package", ["pipeline", "store", "stages", "stages.transforms", "trainer", "trainer.initializers"]
)
def test_every_public_name_is_in_some_page(package):
    code = " ".join(re.findall(r"```.*?```|`[^`\n]+`", "\n".join(TEXTS.values()), re.DOTALL))
    module = importlib.import_module(f"headrace.{package}")
    names = set(module.__all__)
    for exported in [getattr(module, name) for name in module.__all__]:
        if inspect.isclass(exported):
            inherited = [base for base in exported.__mro__ if not base.__module__.startswith("headrace")]
            names |= set(dir(exported)).difference(*map(dir, inherited))
        if callable(exported):
            parameters = inspect.signature(exported).parameters.values()
            names |= {each.name for each in parameters if each.default is not each.empty}
    assert {name for name in names if not name.startswith("_")} - set(re.findall(r"\w+", code)) == set()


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
