"""Names a value that one step hands on to the next."""

from types import FrameType

from sapwood._observe.sites import Site
from sapwood.guard.explain.evidence import names, source
from sapwood.guard.explain.evidence.names import Name


def variable_at(use: Site, name: Name | None, error: BaseException) -> str | None:
    """Name a value with a graph as the line of its `use` does. That variable may hold the next value by now."""
    if name is not None and name.owner is not None:
        return name.text
    known = None if name is None else name.text
    for frame in _frames_with(use, error):
        read = source.values_read(frame, use.line or 0)
        if known in read:
            return known
        with_graph = []
        for text, held in read.items():
            if any(tensor.grad_fn is not None for _, tensor in names.tensors_within(text, held)):
                with_graph.append(text)
        assigned = [text for text in with_graph if text in source.names_assigned(use)]
        if len(assigned or with_graph) == 1:
            return (assigned or with_graph)[0]
    return known


def definition_of(name: str | None, use: Site, error: BaseException) -> Site | None:
    """Find the one line that assigns to a variable, in the function that has its `use`."""
    frames = _frames_with(use, error)
    return source.definition_of(Name(name, owner=frames[0].f_code)) if name and frames else None


def _frames_with(site: Site, error: BaseException) -> list[FrameType]:
    """List the exception's frames whose code has the line of `site`, the outermost first."""
    frames = [frame for frame in reversed(names.users_frames(error)) if frame.f_code.co_filename == site.file]
    return [frame for frame in frames if site.line in {line for *_, line in frame.f_code.co_lines()}]


def is_handed_on(name: str | None, use: Site) -> bool:
    """Tell whether the line that uses a value also gives it its next one. `decoder.state` is `self.state` there."""
    return name is not None and _last_part(name) in map(_last_part, source.names_assigned(use))


def _last_part(name: str) -> str:
    return name.rpartition(".")[2]
