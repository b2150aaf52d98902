"""Print a core, a run's record, a checkpoint, a program, a model file or a file of tensors."""

import argparse


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", help="a path or an fsspec URL; the format is detected from the content")
    parser.add_argument("--backward", action="store_true", help="list a program's backward and optimizer operators too")


def run(args: argparse.Namespace) -> int:
    from sapwood import Program, _files
    from sapwood._state.file import kind_of
    from sapwood.run.checkpoints import summary
    from sapwood.tree import files
    from sapwood.watching import record

    fs, name = _files.resolve(args.file)
    kind = "checkpoint" if fs.isdir(name) else kind_of(args.file)
    if kind == "core":
        _show_core(args.file, args.backward)
    elif kind is not None:
        print(summary.summarise(args.file))
    else:
        with _files.open_binary(args.file, block_size=4096) as file:
            head = file.read(4096)
        if record.is_record(head):
            print(record.summarise(args.file))
        elif files.holds_tensors(head):
            _show_tensors(args.file)
        else:
            print(Program.load(args.file).listing(backward=args.backward))
    return 0


def _show_tensors(path: str) -> None:
    from sapwood import show, tree
    from sapwood._text import listed, printable
    from sapwood.tree.files import load_tensors
    from sapwood.tree.pickles import Unread

    content = load_tensors(path)
    show(content, path)
    if unread := dict.fromkeys(leaf.name for leaf in tree.leaves(content) if isinstance(leaf, Unread)):
        print(
            f"Not loaded, because that would run code from the file: {listed(unread, 12, lambda n: printable(n, 100))}"
        )


def _show_core(path: str, backward: bool) -> None:
    from sapwood import Core, show
    from sapwood._text import printable

    core = Core.load(path)
    print(core.finding, end="\n\n")
    if core.args or core.kwargs:
        lone = len(core.args) == 1 and not core.kwargs
        show(core.args[0] if lone else dict(enumerate(core.args)) | core.kwargs, "the step's inputs")
    if core.operator is not None:
        show(core.origin_inputs, f"the inputs of {core.operator}")
    print(printable(", ".join(f"{name} {version}" for name, version in core.versions.items())))
    if backward:
        print(f"\n{core.program.listing(backward=True)}")
