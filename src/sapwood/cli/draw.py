"""Draw a program, a model file or a core as a picture or a page."""

import argparse


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", help="a path or an fsspec URL; the format is detected from the content")
    parser.add_argument("-o", "--output", required=True, metavar="OUT", help="ends in .html, .svg, .png, .pdf or .dot")
    parser.add_argument(
        "--highlight",
        action="append",
        default=[],
        metavar="REGEX",
        help="mark the operator types, variables and modules that match; may be repeated",
    )
    parser.add_argument("--depth", type=int, metavar="N", help="fold each module N levels down into one box")
    parser.add_argument(
        "--backward", action="store_true", help="draw the backward and optimizer operators too, as for every core"
    )


def run(args: argparse.Namespace) -> int:
    from sapwood import Core, Program
    from sapwood._state import file as stored
    from sapwood.guard import page

    if stored.kind_of(args.file) == "core":
        page.draw(Core.load(args.file), args.output, highlight=args.highlight, depth=args.depth)
    else:
        Program.load(args.file).draw(args.output, highlight=args.highlight, depth=args.depth, backward=args.backward)
    return 0
