"""A reply's Markdown as a tree of elements. The page builds it node by node, so no text is ever parsed as HTML."""

from typing import Any

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode

Node = str | dict[str, Any]  # a text, or an element with its "tag", its "children" and perhaps "href" or "start"

# A picture would be fetched from wherever the reply says. Without that rule it is a link, which loads nothing.
_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"]).disable("image")
_LINKED = ("https://", "http://", "mailto:")


def render(text: str) -> list[Node]:
    return _children(SyntaxTreeNode(_PARSER.parse(text)))


def _children(parent: SyntaxTreeNode) -> list[Node]:
    return [each for node in parent.children for each in _nodes(node)]


def _nodes(node: SyntaxTreeNode) -> list[Node]:
    if node.type == "text":
        return [node.content]
    if node.type in ("softbreak", "hardbreak"):  # a chat's line breaks are meant
        return [{"tag": "br", "children": []}]
    if node.type in ("fence", "code_block", "code_inline"):
        return [{"tag": "code" if node.type == "code_inline" else "pre", "children": [node.content]}]
    href = str(node.attrs.get("href", ""))
    if node.type == "link" and not href.lower().startswith(_LINKED):
        return [*_children(node), f" ({href})"]
    if node.type == "inline" or node.hidden:  # the paragraphs of a tight list are hidden
        return _children(node)
    kept = {name: value for name, value in node.attrs.items() if name in ("href", "start")}
    return [{"tag": node.tag, "children": _children(node), **kept}]
