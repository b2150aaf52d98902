"""A listener that writes down what it hears."""

import typing

from torch import nn

from sapwood._loop import events
from sapwood._text import counted


def name_of(event):
    match event:
        case events.Backward(is_nested=True):
            return "Backward inside another"
        case events.Backward(trains=False):
            return "Backward that does not train"
        case events.Backward():
            return f"Backward of {counted(len(event.losses), 'loss', 'losses')}"
        case events.Update(optimizer=None):
            return "Update by hand"
        case events.Update() if event.outer is not None:
            return "Update of an inner optimizer"
        case events.ZeroGrad(owner=nn.Module()):
            return "ZeroGrad of a module"
        case events.Scaling():
            return f"Scaling {event.method}"
        case events.Write():
            return f"Write to {event.to}"
    return type(event).__name__


class Hearing(events.Listener):
    wants = frozenset(typing.get_args(events.Event)) - {events.InnerForward, events.Opaque, events.Guarded}

    def __init__(self):
        self.heard, self.open, self.latest_loss = [], [], None

    def wants_updates_by_hand(self):
        return True

    def before(self, event):
        self.heard.append(name_of(event))
        if not isinstance(event, events.Update | events.Write):
            self.open.append(event)
        if isinstance(event, events.Backward) and event.losses:
            self.latest_loss = event.losses[-1].item()

    def after(self, event, result):
        self.raised(event, None)

    def raised(self, event, error):
        self.open = [other for other in self.open if other is not event]
