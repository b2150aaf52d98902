"""The public names, signatures and flags. Lines may be added to `contract.txt`; none may change or go."""

import argparse
import ast
import dataclasses
import inspect
from pathlib import Path

import sapwood as sw
from sapwood.checks import Problem, Report
from sapwood.cli import check, demo, diff, draw, replay, run, show
from sapwood.diff.report.verdict import Verdict
from sapwood.guard import page
from sapwood.guard.history.steps import Step
from sapwood.guard.options import GuardOptions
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


def reached():
    """What the manual shows, though no package exports it: the results of calls, and attributes of instances."""
    for thing in (Problem, Report):
        yield from described(f"sapwood.checks.{thing.__name__}", thing)
    yield from (f"sapwood diff --json: {key}" for key in Verdict("same", "").as_json())
    yield from described("sapwood.guard.page.draw", page.draw)
    for function in (sw.load_ipython_extension, sw.unload_ipython_extension):
        yield from described(f"sapwood.{function.__name__}", function)
    shown = {*Step._fields, Step.module_norms.fget.__name__} - {"gradients"}  # the packed form of `module_norms`
    yield from (f"sapwood.Guard.history[].{name}" for name in shown)
    yield from (f"sapwood.watch {name}=" for name in GuardOptions.__annotations__)
    for instance in (sw.Guard([]), sw.NonFiniteError(sw.Finding(0))):
        public = [name for name in vars(instance) if not name.startswith("_") and name != "driver"]
        yield from (f"sapwood.{type(instance).__name__}.{name}" for name in public)


def surface():
    yield from reached()
    for package in (sw, sw.tree, sw.program, sw.run, sw.space, sw.data):
        for name in package.__all__:
            if package is sw or name not in sw.__all__:
                yield from described(f"{package.__name__}.{name}", getattr(package, name))
    for thing in (transformers.guard_trainer, transformers.replay, lightning.GuardCallback, lightning.replay):
        yield from described(f"{thing.__module__}.{thing.__name__}", thing)
    for command in (check, demo, diff, draw, replay, run, show):
        command.configure(parser := argparse.ArgumentParser(add_help=False))
        name = command.__name__.rpartition(".")[2]
        yield from (f"sapwood {name} {flag}" for a in parser._actions for flag in a.option_strings or [a.dest.upper()])


def parameters(line):
    """The names that may be given by position, and each parameter's default as text, or None."""
    found = ast.parse(f"def f({line.partition('(')[2]}: pass").body[0].args
    positional = [p.arg for p in found.args]
    defaults = [None] * (len(positional) - len(found.defaults)) + found.defaults + found.kw_defaults
    names = positional + [p.arg for p in found.kwonlyargs]
    return positional, {name: value and ast.unparse(value) for name, value in zip(names, defaults, strict=True)}


def extends(new, old):
    """Whether every call of the `old` signature means the same under the `new` one."""
    if "(" not in old or new.partition("(")[0] != old.partition("(")[0]:
        return False
    (order, defaults), (old_order, old_defaults) = parameters(new), parameters(old)
    kept = all(name in defaults and value in (None, defaults[name]) for name, value in old_defaults.items())
    optional = all(value is not None for name, value in defaults.items() if name not in old_defaults)
    return order[: len(old_order)] == old_order and kept and optional


def test_the_public_surface_is_the_pinned_one():
    now, pinned = set(surface()), set(Path(__file__).with_name("contract.txt").read_text().splitlines())
    assert not now - pinned
    assert not [old for old in pinned - now if not any(extends(new, old) for new in now)]


def test_what_extends_a_signature():
    assert extends("f(a, b=1, *, c=2)", "f(a)") and extends("f(a=0)", "f(a)")
    assert not any(
        extends(new, "f(a, b=1)") for new in ("f(a)", "f(a, b=2)", "f(b, a)", "f(a, b=1, *, c)", "g(a, b=1)")
    )
