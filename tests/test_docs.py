"""Runs each page's Python blocks in order, in one namespace, in an empty folder, and follows its links."""

import functools
import importlib
import inspect
import itertools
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
    for page in [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
}
#: Without the changelog, which may name what is gone, and the page for contributors.
MANUAL = {page: text for page, text in TEXTS.items() if page.is_relative_to(ROOT / "docs")}


def name_of(page):
    return page.relative_to(ROOT).as_posix()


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
        f"{name_of(page)}: {file}#{anchor}"
        for page, text in TEXTS.items()
        for file, anchor in links(text)
        if not resolves((page.parent / file).resolve() if file else page, anchor)
    ]
    assert broken == []


def test_every_page_is_in_the_navigation():
    navigation = (ROOT / "mkdocs.yml").read_text(encoding="utf-8").partition("\nnav:\n")[2]
    assert set(MANUAL) - {ROOT / "docs" / page for page in re.findall(r"\S+\.md", navigation)} == set()


def names_in(text):
    """The words in code, and those that begin an entry of a docstring's `Args` or `Attributes`."""
    code = re.findall(r"```.*?```|`[^`\n]+`|^    \w+: ", text, re.DOTALL | re.MULTILINE)
    return set(re.findall(r"\w+", " ".join(code)))


def test_names_count_only_in_code_and_entries():
    assert names_in("a `b(c)` d: e\n\nArgs:\n    f: g\n        h: i\n```\nj\n```") == set("bcfj")


def described(name, value):
    """The names that the API reference describes in an entry. Members count only with their own docstring."""
    has_text = inspect.isclass(value) or inspect.isroutine(value) or inspect.ismodule(value)
    has_text |= isinstance(value, property | functools.cached_property)
    if name.startswith("_") or not has_text or not value.__doc__:
        return set()
    members = vars(value).items() if inspect.isclass(value) else ()
    return {name}.union(names_in(inspect.cleandoc(value.__doc__)), *itertools.starmap(described, members))


@pytest.mark.parametrize(
    "package", ["pipeline", "store", "stages", "stages.transforms", "trainer", "trainer.initializers"]
)
def test_every_public_name_is_in_some_page(package):
    manual = "\n".join(MANUAL.values())
    assert f"\n::: headrace.{package}\n" in manual
    module = importlib.import_module(f"headrace.{package}")
    names, known = set(module.__all__), names_in(manual)
    for name in module.__all__:
        exported = getattr(module, name)
        known |= described(name, exported)
        if inspect.isclass(exported):
            inherited = [base for base in exported.__mro__ if not base.__module__.startswith("headrace")]
            names |= set(dir(exported)).difference(*map(dir, inherited))
        if callable(exported):
            parameters = inspect.signature(exported).parameters.values()
            names |= {each.name for each in parameters if each.default is not each.empty}
    assert {name for name in names if not name.startswith("_")} - known == set()


def test_blocks_are_found_unless_marked():
    text = "```python\na\n```\n<!-- not run -->\n```python\nb\n```\n```sh\nc\n```\n```python\nd\n```\n"
    assert blocks(text) == ["\na\n", "\n" * 11 + "d\n"]


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # A real module, because dataclasses and pickle look classes up in theirs.
    module = types.ModuleType("documented_example")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    for code in PAGES[page]:
        exec(compile(code, page, "exec"), vars(module))
