"""The report's markup and style. The page is built as a tree, so text is escaped without anyone's care."""

from collections.abc import Sequence
from xml.etree.ElementTree import Element, tostring

# The series take Okabe and Ito's colours, and differ in their dashes too. The shares differ in lightness.
_STYLE = """
:root{color-scheme:light dark;--paper:#fff;--card:#f5f6f8;--ink:#1b1f24;--soft:#59626d;--rule:#d9dde3;
--c0:#0072b2;--c1:#d55e00;--c2:#009e73;--c3:#cc79a7;--c4:#e69f00;--c5:#56b4e9;--faint:#9aa3ad;
--dark:#0b5a94;--warm:#f0a830;--pale:#c9ced6;--extra:#b5558c;--bad:#b3261e}
@media(prefers-color-scheme:dark){:root{--paper:#14171b;--card:#1d2127;--ink:#e6e9ed;--soft:#a3acb7;
--rule:#353b44;--c0:#56b4e9;--c1:#f08033;--c2:#2fc49b;--c4:#f0e442;--c5:#7d8cff;--faint:#69727d;
--dark:#3487c7;--warm:#f5b94f;--pale:#464d57;--extra:#e3a5c8;--bad:#ff8a80}}
body{margin:0 auto;max-width:70rem;padding:1rem 1rem 3rem;background:var(--paper);color:var(--ink);
font:16px/1.45 system-ui,sans-serif;overflow-wrap:anywhere}
h1{margin:.4rem 0 .2rem;font-size:1.7rem}h2{margin:2rem 0 .3rem;font-size:1.2rem}p{margin:.35rem 0}
.soft{color:var(--soft);font-size:.9rem}
.box{margin:1rem 0;padding:.7rem 1rem;border-left:5px solid var(--warm);border-radius:4px;
background:var(--card)}.box h2{margin:0}.bad{border-color:var(--bad)}.bad h2,.failed,.silent{color:var(--bad)}
pre{margin:.3rem 0;white-space:pre-wrap}
.grid{display:grid;gap:.8rem;grid-template-columns:repeat(auto-fill,minmax(min(19rem,100%),1fr));
margin:.8rem 0}
figure{margin:0;padding:.6rem .7rem;border-radius:6px;background:var(--card)}figcaption{font-weight:600}
figure>svg{display:block;width:100%}svg text{fill:var(--soft);font-size:11.5px}
.rule{stroke:var(--rule)}.line{fill:none;stroke:currentColor;stroke-width:2;stroke-linejoin:round}
.dots{fill:none;stroke:currentColor;stroke-width:5;stroke-linecap:round}.area{fill:currentColor}
.s0{color:var(--c0)}.s1{color:var(--c1)}.s2{color:var(--c2)}.s3{color:var(--c3)}.s4{color:var(--c4)}
.s5{color:var(--c5)}.faint{color:var(--faint)}.faint.line{stroke-width:1}.faint.dots{stroke-width:2.5}
.s1.line{stroke-dasharray:7 3}.s2.line{stroke-dasharray:2 3}.s3.line{stroke-dasharray:9 3 2 3}
.s4.line{stroke-dasharray:4 5}.s5.line{stroke-dasharray:14 4}
.dark{color:var(--dark)}.warm{color:var(--warm)}.pale{color:var(--pale)}.extra{color:var(--extra)}
.legend{display:flex;flex-wrap:wrap;gap:0 .9rem;font-size:.82rem}.legend svg{margin-right:.3rem}
.scroll{overflow-x:auto;margin:.6rem 0}table{border-collapse:collapse;font-size:.9rem;
font-variant-numeric:tabular-nums}th,td{padding:.25rem .65rem;border-bottom:1px solid var(--rule);
text-align:right;white-space:nowrap}tr>:first-child{padding-left:0;text-align:left}.marked{font-weight:700}
th{color:var(--soft);white-space:normal;overflow-wrap:normal;vertical-align:bottom}
@media(max-width:30rem){table{font-size:.8rem}th,td{padding:.25rem .35rem}}
"""


def tag(name: str, /, *children: Element | str | None, **attributes: object) -> Element:
    """An element. In an attribute's name, a last underscore is dropped and the others become hyphens."""
    element = Element(name, {k.rstrip("_").replace("_", "-"): str(v) for k, v in attributes.items()})
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif child and len(element):
            element[-1].tail = (element[-1].tail or "") + child
        elif child:
            element.text = (element.text or "") + child
    return element


def table(rows: Sequence[Sequence[str]], marked: int | None = None) -> Element:
    """The first row holds the headings; `marked` counts from the next."""
    head = tag("tr", *(tag("th", cell, scope="col") for cell in rows[0]))
    body = [tag("tr", *(tag("td", cell) for cell in row)) for row in rows[1:]]
    if marked is not None:
        body[marked].set("class", "marked")
    return tag("div", tag("table", tag("thead", head), tag("tbody", *body)), class_="scroll", tabindex=0)


def document(title: str, *body: Element) -> str:
    policy = "default-src 'none'; style-src 'unsafe-inline'"
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=policy),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title),
        tag("style", _STYLE),
    )
    html = tag("html", head, tag("body", tag("main", *body)), lang="en")
    return f"<!doctype html>\n{tostring(html, encoding='unicode', method='html')}\n"
