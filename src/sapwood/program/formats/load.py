"""Tell a file's format from its first bytes, and hand it to its reader."""

import json
import os
import re
import zipfile
from collections.abc import Callable
from dataclasses import replace
from typing import BinaryIO

from sapwood._files import PathLike, open_binary
from sapwood._text import printable
from sapwood.program.formats import saved
from sapwood.program.formats.onnx import read_onnx
from sapwood.program.formats.paddle_desc import read_program_desc
from sapwood.program.formats.paddle_pir import read_pir
from sapwood.program.record import Record

EXPECTED = "expected an ONNX model, a Paddle program or a program saved by Sapwood"


def load(path: PathLike) -> Record:
    where = printable(os.fspath(path))
    with open_binary(path) as file:
        try:
            name, read, limit = _recognise(file)
            size = file.seek(0, os.SEEK_END) / 2**20
            if size > limit:
                raise ValueError(f"its size, {size:,.0f} MiB, is past the limit of {limit:,} MiB for {name}")
            file.seek(0)
            return replace(read(file.read()), file=_name_of(path))
        except ValueError as error:
            raise ValueError(f"{where}: {printable(str(error), 400)}") from None
        except ImportError as error:
            package = "onnx" if read is read_onnx else "protobuf"
            needs = f"reading {name} needs the {package} package ({error}): pip install {package}"
            raise ImportError(f"{where}: {needs}") from None


def _name_of(path: PathLike) -> str:
    """Give a file's name without its folders, and without a URL's query, which may hold a token."""
    return re.split(r"[/\\]", os.fspath(path).partition("?")[0])[-1]


def _recognise(file: BinaryIO) -> tuple[str, Callable[[bytes], Record], int]:
    """The format's name, its reader, and the most MiB that are read."""
    head = file.read(4096)
    # A ProgramDesc starts with a newline, and its second byte may be a brace; its third is never a quote.
    if re.match(r'\s*\{\s*("|\}|$)', head.decode(json.detect_encoding(head), errors="replace")):
        return ("JSON", _read_json, 256)
    if re.match(rb"\x0a[\x80-\xff]{0,4}[\x00-\x7f]\x08", head):  # the first block, its length, and its index
        return ("a Paddle ProgramDesc", read_program_desc, 256)
    if head.startswith(b"\x08"):  # the IR version
        return ("an ONNX model", read_onnx, 2048)
    if not head:
        raise ValueError(f"{EXPECTED}, found an empty file")
    if head.startswith(b"version https://git-lfs"):
        raise ValueError(f"{EXPECTED}, found a Git LFS pointer; fetch the file itself with git lfs pull")
    if head.startswith(b"PK\x03\x04") and _holds_exported_program(file):
        raise ValueError(
            "it is a .pt2 archive of torch.export, and opening one can run code; if you trust it, run "
            'sapwood.Program.from_torch(torch.export.load(path)).save("model.json") and open that file'
        )
    if head.startswith((b"PK\x03\x04", b"\x80")):
        raise ValueError(
            f"{EXPECTED}, found a zip archive or a pickle, such as a checkpoint; "
            "for a torch model, use sapwood.trace or Program.from_torch and save the result"
        )
    raise ValueError(f"{EXPECTED}, found a file that starts with {head[:16]!r}")


def _holds_exported_program(archive: BinaryIO) -> bool:
    """By the name of the graph's entry, as torch writes it today and as 2.6 does."""
    try:
        names = zipfile.ZipFile(archive).namelist()
    except (zipfile.BadZipFile, NotImplementedError):
        return False
    return any(re.fullmatch(r"[^/]*/models/[^/]+\.json|serialized_exported_program\.json", name) for name in names)


def _read_json(content: bytes) -> Record:
    match document := saved.parse_json(content):
        case {"format": saved.FORMAT}:
            return saved.read(document)
        case {"base_code": {"magic": "pir"}}:
            return read_pir(document)
    raise ValueError(f"{EXPECTED}, found JSON of another kind")
