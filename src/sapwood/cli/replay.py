"""Run a core's origin again on its recorded inputs."""

import argparse


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("core", help="the path of a core")


def run(args: argparse.Namespace) -> int:
    import torch

    from sapwood import Core, show, tree
    from sapwood._finite import exact
    from sapwood._text import printable

    core = Core.load(args.core)
    try:
        outputs = core.rerun_op()
    except (RuntimeError, IndexError) as error:
        if type(error).__name__ == core.finding.error:
            show(core.origin_inputs, f"the inputs of {core.operator}")
            print(f"\nReproduced: it raised {core.finding.error} again: {printable(str(error), 200)}")
            return 0
        raise ValueError(f"{args.core}: {core.operator} does not run here: {error}") from error
    print(*(printable(str(line)) for line in (core.finding.origin, *core.finding.source)), sep="\n", end="\n\n")
    show(core.origin_inputs, f"the inputs of {core.operator}")
    show(outputs, "its outputs")
    found = exact.find([leaf for leaf in tree.leaves(outputs) if isinstance(leaf, torch.Tensor)])
    if any(found):
        print(f"\nReproduced: it made {'NaN' if any(f.nan for f in found) else 'Inf'} again.")
    else:
        print("\nNot reproduced: on this machine its outputs are finite.")
    return 0
