"""Makes a traceback what it would be without the watch."""

from types import TracebackType

from torch.overrides import handle_torch_function

from sapwood._observe.sites import is_sapwoods, is_torchs
from sapwood.guard.finding import NonFiniteError
from sapwood.watching.tape.places import is_stand_in


def drop_our_frames(error: BaseException | None) -> None:
    """Take the frames of our wrappers out of the traceback of `error`."""
    if error is None:
        return
    kept: list[TracebackType] = []
    entry = error.__traceback__
    while entry is not None:
        code, following = entry.tb_frame.f_code, entry.tb_next
        if code is handle_torch_function.__code__ and following is not None and is_sapwoods(following.tb_frame.f_code):
            del kept[-1:]  # the function that handed itself to the recorder comes again
        elif not kept or not (is_sapwoods(code) or is_stand_in(code)):
            kept.append(entry)
        entry = following
    if isinstance(error, NonFiniteError):
        while len(kept) > 1 and is_torchs(kept[-1].tb_frame.f_code):
            kept.pop()  # which only called our hook
    for entry, following in zip(kept, [*kept[1:], None], strict=False):
        entry.tb_next = following
