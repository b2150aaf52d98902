"""Train a small model until it meets a NaN, explain it, and check a fix."""

import argparse


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--core-dir", default="cores", help="where the core and its page go (default: cores)")


def run(args: argparse.Namespace) -> int:
    from rich.progress import Progress

    import sapwood as sw
    from sapwood.cli import demo_model
    from sapwood.guard import page

    sw.set_seed(0)
    model, optimizer, step = demo_model.training()
    guard = sw.Guard(model, optimizer, core_dir=args.core_dir)
    guarded = guard(step)
    print("Training a model that tells whether two waveforms have the same pitch.")
    try:
        with Progress() as progress:
            task = progress.add_task("training", total=demo_model.STEPS)
            for batch in demo_model.batches():
                progress.update(task, advance=1, description=f"loss {guarded(batch).item():.3f}")
    except sw.NonFiniteError as error:
        print(f"\nsapwood.NonFiniteError: {error}\n")
        path = error.core_path
    else:
        print("This run met no NaN.")
        return 0
    if path is None:
        raise OSError(f"no core could be written to {args.core_dir}; choose another folder with --core-dir")

    core = sw.Core.load(path)
    print("Replaying the core.")
    for label, eps in (("as it was", 0.0), ("with squared.clamp_min(1e-12)", 1e-12)):
        model.head.distance.eps = eps
        finding = guard.replay(core, step)
        print(f"  {label + ':':32}{'the fault is gone' if finding is None else f'fails again at the {finding.origin}'}")
    try:
        page.draw(core, f"{path}.html")
        print(f"\nOpen {path}.html to see the fault on the step's graph.")
    except ImportError as error:
        print(f"\nNo page was drawn: {error}")
    return 0
