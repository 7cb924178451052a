"""MkDocs hooks that give the site a page for each file or folder outside docs/ that a page links to.

So one relative link works both in the repository and in the site.
"""

import os
import re
from pathlib import Path

from mkdocs.structure.files import File

DOCS = Path(__file__).resolve().parents[1]
ROOT = DOCS.parent
#: Code, which stays as it is, or the path in a link.
LINK = re.compile(r"^```.*?^```|`[^`\n]*`|(?<=\]\()(?P<path>[^)#:\s]+)(?=[)#])", re.MULTILINE | re.DOTALL)


def place(path):
    """Where a path of the repository is among the site's pages."""
    if path.is_relative_to(DOCS):
        return path
    page = DOCS / "repository" / path.relative_to(ROOT)
    return page if page.suffix == ".md" else page.with_name(f"{page.name}.md")


def as_markdown(path):
    title = f"# `{path.relative_to(ROOT)}`\n\n"
    if path.is_dir():
        names = sorted(file.name for file in path.glob("[!_.]*") if file.suffix in (".py", ".md"))
        return title + "".join(f"- [`{name}`]({path.name}/{name})\n" for name in names)
    text = path.read_text(encoding="utf-8")
    return text if path.suffix == ".md" else f"{title}````{path.suffix[1:]}\n{text}````\n"


def on_files(files, config):
    pages = {Path(file.abs_src_path).resolve(): file for file in files.documentation_pages()}
    waiting = list(pages)

    def relink(path, link):
        # A missing target is left for MkDocs to report.
        if not link["path"] or not (target := (path.parent / link["path"]).resolve()).exists():
            return link[0]
        if target not in pages and not target.is_relative_to(DOCS):
            pages[target] = File.generated(config, place(target).relative_to(DOCS).as_posix(), content="")
            files.append(pages[target])
            waiting.append(target)
        return os.path.relpath(place(target), place(path).parent)

    for path in waiting:
        pages[path].content_string = LINK.sub(lambda link, path=path: relink(path, link), as_markdown(path))
