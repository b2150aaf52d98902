"""The public names, signatures and flags. Lines may be added to `contract.txt`; none may change or go."""

import argparse
import dataclasses
import inspect
from pathlib import Path

import sapwood as sw
from sapwood.cli import demo, draw, replay, show
from sapwood.integrations import lightning, transformers


def signature(function):
    found = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"]
    return str(found.replace(parameters=bare, return_annotation=found.empty))


def described(name, thing):
    if not inspect.isclass(thing):
        yield f"{name}{signature(thing)}" if inspect.isfunction(thing) else name
        return
    fields = dataclasses.fields(thing) if dataclasses.is_dataclass(thing) else ()
    own_constructor = not fields and "__init__" in vars(thing)
    yield f"{name}{signature(thing.__init__)}" if own_constructor else name
    yield from (f"{name}.{field.name}" for field in fields if not field.name.startswith("_"))
    for member, value in vars(thing).items():
        if not member.startswith("_") and (isinstance(value, property | staticmethod) or inspect.isfunction(value)):
            yield from described(f"{name}.{member}", getattr(thing, member))


def surface():
    for package in (sw, sw.tree, sw.program, sw.run, sw.space, sw.data):
        for name in package.__all__:
            if package is sw or name not in sw.__all__:
                yield from described(f"{package.__name__}.{name}", getattr(package, name))
    yield from described("sapwood.integrations.transformers.guard_trainer", transformers.guard_trainer)
    yield from described("sapwood.integrations.lightning.GuardCallback", lightning.GuardCallback)
    for command in (demo, draw, replay, show):
        command.configure(parser := argparse.ArgumentParser(add_help=False))
        name = command.__name__.rpartition(".")[2]
        yield from (f"sapwood {name} {flag}" for a in parser._actions for flag in a.option_strings or [a.dest.upper()])


def test_the_public_surface_is_the_pinned_one():
    assert sorted(surface()) == sorted(Path(__file__).with_name("contract.txt").read_text().splitlines())
