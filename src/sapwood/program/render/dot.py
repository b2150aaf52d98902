"""A picture in Graphviz's DOT language.

The forward pass runs down the page and the later phases run back up beside it. So a layer's backward stands next to
its forward, and the activations that it saved take a short way across.
"""

from collections.abc import Iterator, Mapping

from sapwood._text import printable
from sapwood.program.render.picture import Cluster, Edge, Picture, PictureNode

Style = Mapping[str, object]

_FONT = {"fontname": "Helvetica,Arial,sans-serif", "fontsize": 11, "fontcolor": "#1f2933"}
# Without the limits on network simplex and crossing reduction, a few hundred nodes with long edges take minutes.
_GRAPH = {"nslimit": 4, "nslimit1": 4, "mclimit": 0.5, "newrank": "true", "ranksep": 0.28, "nodesep": 0.22, "pad": 0.2}
_MANY_NODES = 500
# Beyond that, even those limits allow many seconds, and routing curves around the nodes takes as long again.
_HASTY = {"nslimit": 0.01, "nslimit1": 0.2, "mclimit": 0.01, "remincross": "false", "splines": "line"}
_NODES: dict[str, Style] = {
    "operator": {"shape": "box", "style": "rounded,filled", "fillcolor": "#dbeafe", "color": "#5b8fd6"},
    "fold": {"shape": "box3d", "style": "filled", "fillcolor": "#e6e0fa", "color": "#8571cf", "margin": "0.16,0.09"},
    "parameter": {"shape": "note", "style": "filled", "fillcolor": "#dcf3df", "color": "#57a566", "fontsize": 10},
    "input": {"shape": "box", "style": "filled,bold", "fillcolor": "#ffffff", "color": "#3e4c59", "fontsize": 10},
    "variable": {"shape": "box", "style": "filled", "fillcolor": "#ffffff", "color": "#d3d9e0", "fontsize": 9},
    "undeclared": {"shape": "box", "style": "filled,dashed", "fillcolor": "#ffffff", "color": "#7b8794", "fontsize": 9},
}
_CLUSTERS: dict[str, Style] = {
    "phase": {"style": "rounded,filled", "fillcolor": "#f6f7f9", "color": "#f6f7f9", "fontsize": 16, "margin": 14},
    "block": {"style": "rounded,dashed", "color": "#7b8794", "fontsize": 12, "margin": 10},
    "module": {"style": "rounded", "color": "#c2cad3", "fontsize": 10, "margin": 8},
}
_MARKS: dict[str, Style] = {
    "highlight": {"fillcolor": "#ffe9a3", "color": "#d98a00", "penwidth": 2},
    "route": {"fillcolor": "#fde0dd", "color": "#d92d20", "penwidth": 2},
    "damage": {"fillcolor": "#7a1710", "color": "#d92d20", "fontcolor": "#ffffff", "penwidth": 2},
    "start": {"fillcolor": "#d92d20", "color": "#8f1a11", "fontcolor": "#ffffff", "penwidth": 2},
}


def dot(picture: Picture) -> str:
    """Node `n7` is `picture.nodes[7]`. The user's names stand only in labels."""
    ids = {node: f"n{index}" for index, node in enumerate(picture.nodes)}
    caption = {"label": _label(picture.note), "labelloc": "t", "labeljust": "l"} if picture.note else {}
    effort = _HASTY if len(picture.nodes) > _MANY_NODES else {}
    lines = [
        f"graph {_attributes({**_GRAPH, **effort, **_FONT, **caption})}",
        f"node {_attributes({**_FONT, 'height': 0.26, 'width': 0.4, 'margin': '0.11,0.05'})}",
        f"edge {_attributes({'color': '#7b8794', 'arrowsize': 0.6})}",
        *_contents(picture.nodes, 0, ids),
        *(_edge(edge, ids) for edge in picture.edges),
    ]
    return "digraph program {\n" + "".join(f"  {line}\n" for line in lines) + "}\n"


def _contents(nodes: list[PictureNode], level: int, ids: dict[PictureNode, str]) -> Iterator[str]:
    """The nodes that lie `level` clusters deep, and the clusters that hold the rest."""
    inner: dict[Cluster, list[PictureNode]] = {}
    for node in nodes:
        if len(node.clusters) > level:
            inner.setdefault(node.clusters[level], []).append(node)
        else:
            yield _node(node, ids[node])
    for (kind, name), members in inner.items():
        next_down = {node.clusters[level + 1 : level + 2] for node in members}
        if kind == "module" and len(next_down) == 1 and next_down != {()}:  # it holds one module and nothing else
            yield from _contents(members, level + 1, ids)
            continue
        style = {**_CLUSTERS[kind], "label": _label(printable(name, 80)), "labeljust": "l", "fontcolor": "#616e7c"}
        yield f"subgraph cluster_{ids[members[0]]}_{level} {{"
        yield f"  graph {_attributes({**style, 'class': kind})}"
        yield from (f"  {line}" for line in _contents(members, level + 1, ids))
        yield "}"


def _node(node: PictureNode, id: str) -> str:
    marks = [mark for mark in _MARKS if mark in node.marks]
    style = {"label": _label(*node.lines), "id": id, "class": " ".join([node.kind, *marks]), **_NODES[node.kind]}
    for mark in marks:
        style |= _MARKS[mark]
    return f"{id} {_attributes(style)}"


def _edge(edge: Edge, ids: dict[PictureNode, str]) -> str:
    tail, head = ids[edge.tail], ids[edge.head]
    style: dict[str, object] = {"id": f"{tail}-{head}"}
    if edge.control:
        style["style"] = "dashed"
    style |= {"weight": 8} if edge.tail.phase == edge.head.phase else {"class": "across", "color": "#c0c8d2"}
    # A folded optimizer holds every weight's name, and its edges from all other layers would drown a match.
    ends = [edge.tail] if (edge.head.kind, edge.head.phase) == ("fold", "optimizer") else [edge.tail, edge.head]
    if edge.on_route or any("highlight" in end.marks for end in ends):
        mark = "route" if edge.on_route else "highlight"
        style |= {"class": mark, "color": _MARKS[mark]["color"], "penwidth": 2}
    if edge.on_route:
        style["weight"] = 40  # keeps it short and straight
    if "forward" not in (edge.tail.phase, edge.head.phase):
        return f"{head} -> {tail} {_attributes({**style, 'dir': 'back'})}"
    return f"{tail} -> {head} {_attributes(style)}"


def _label(*lines: str) -> str:
    """Graphviz would read backslashes as escapes, and ampersands as the start of an HTML entity."""
    return r"\n".join(line.replace("\\", r"\\").replace('"', r"\"").replace("&", "&amp;") for line in lines)


def _attributes(style: Style) -> str:
    return "[" + ", ".join(f'{name}="{value}"' for name, value in style.items()) + "]"
