"""A folder in the format of torch.distributed.checkpoint. That package is slow to import, and so is this module.

Its planners decide which rank writes which piece, and which pieces a rank reads. We call them step by step, since
`dcp.save` would need the process group in the background thread, where a script's last line may have destroyed it.
"""

import contextlib
import io
import pickle
import time
from collections.abc import Iterator
from posixpath import join
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from sapwood import _ranks, _torch
from sapwood._files import atomic_write, exists, open_binary, remove, write_bytes
from sapwood._state.checksums import SummingWriter
from sapwood._state.file import DamagedError
from sapwood._text import printable
from sapwood.run.checkpoints.replicas import on_first, together

_MARKER = "writing"
"""A file that is in the folder until the save has ended, well or badly."""

_PATIENCE = 1800
"""Seconds that rank 0 waits for the others to finish writing; as long as torch waits in a collective."""


class Writer:
    """One save of sharded tensors. All ranks make it together; `write` then needs no collective."""

    def __init__(self, folder: str, tensors: dict[str, torch.Tensor], copy: bool) -> None:
        self._folder = folder
        self._rank, self._world_size = _ranks.rank(), _ranks.world_size()
        self._files = _Files(folder)
        self._writer = dcp.FileSystemWriter(".", sync_files=False, per_thread_copy_ahead=0)
        self._writer.fs, self._writer.path = self._files, "."  # type: ignore[assignment]
        self._planner = _HeldPlanner()
        self._planner.set_up_planner(dict(tensors), is_coordinator=self._rank == 0)
        plans, self._metadata = self._planner.create_global_plan(
            _ranks.gather(together(self._planner.create_local_plan))
        )
        self._plan = self._planner.finish_plan(self._writer.prepare_global_plan(plans)[self._rank])
        together(lambda: self._planner.hold(self._plan, copy))
        on_first(lambda: self._files.write(_MARKER, b""))
        together(self._check_shared)

    def write(self) -> dict[str, int] | None:
        """Write this rank's pieces. Rank 0 then waits for the others, and returns each file's checksum.

        It returns None if another rank failed, whose error that is to raise.
        """
        try:
            results = self._writer.write_data(self._plan, self._planner).wait()
            self._files.write(_receipt(self._rank), pickle.dumps((results, self._files.checksums)))
        except BaseException:
            self._files.rm_file(_MARKER)  # a signal to rank 0 that works on a full disk too
            raise
        return self._finish() if self._rank == 0 else None

    def _check_shared(self) -> None:
        if not self._files.exists(_MARKER):
            raise FileNotFoundError(
                f"rank {self._rank} does not see {printable(self._folder)}, which rank 0 has made; sharded state "
                "needs a directory that all ranks share"
            )

    def _finish(self) -> dict[str, int] | None:
        deadline = time.monotonic() + _PATIENCE
        results = []
        for rank in range(self._world_size):
            while (receipt := self._read_receipt(rank)) is None:
                if not self._files.exists(_MARKER):
                    return None
                if time.monotonic() > deadline:
                    raise TimeoutError(f"rank {rank} has not written its shards to {printable(self._folder)}")
                time.sleep(0.02)
            results.append(receipt[0])
            self._files.checksums |= receipt[1]
        self._writer.finish(self._metadata, results)
        for path in (_MARKER, *map(_receipt, range(self._world_size))):
            self._files.rm_file(path)
        return self._files.checksums

    def _read_receipt(self, rank: int) -> Any:
        """None while it is not there, or not all of it."""
        with contextlib.suppress(FileNotFoundError, EOFError, pickle.UnpicklingError):
            if self._files.exists(_receipt(rank)):
                return _RecordUnpickler(self._files.read(_receipt(rank))).load()
        return None


def read(folder: str, targets: dict[str, torch.Tensor]) -> None:
    """Fill this rank's part of each of `targets`, however the saved tensors were split."""
    files = _Files(folder)
    try:
        metadata = _RecordUnpickler(files.read(".metadata")).load()
    except pickle.UnpicklingError as error:
        raise DamagedError(f"{printable(join(folder, '.metadata'))} is damaged: {error}") from None
    reader = dcp.FileSystemReader(".")
    reader.fs = files  # type: ignore[assignment]
    reader.set_up_storage_reader(metadata, is_coordinator=False)
    planner = dcp.DefaultLoadPlanner(flatten_state_dict=False)
    planner.set_up_planner(dict(targets), metadata)
    reader.read_data(planner.create_local_plan(), planner).wait()


class _HeldPlanner(dcp.DefaultSavePlanner):
    """Takes hold of this rank's pieces before they are written, so that training may go on meanwhile."""

    def hold(self, plan: dcp.SavePlan, copy: bool) -> None:
        pieces: dict[Any, Any] = {item.index: self.lookup_object(item.index).detach() for item in plan.items}
        self.pieces = {index: piece.to("cpu", copy=True) for index, piece in pieces.items()} if copy else pieces

    def resolve_data(self, write_item: dcp.WriteItem) -> Any:
        return self.pieces[write_item.index]


class _RecordUnpickler(pickle.Unpickler):
    """Torch's own reader would run whatever the file names."""

    def __init__(self, data: bytes) -> None:
        super().__init__(io.BytesIO(data))

    def find_class(self, module: str, name: str) -> Any:
        if name not in _torch.SHARD_RECORDS.get(module, ()):
            raise pickle.UnpicklingError(
                f"it names {printable(f'{module}.{name}', 80)}, which is not a record of shards"
            )
        return super().find_class(module, name)


class _Files:
    """The file system that torch's writer and reader get: one fsspec folder, with a checksum of each file written.

    They never learn where it is, so no path or URL ends up in the metadata.
    """

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.checksums: dict[str, int] = {}

    @contextlib.contextmanager
    def create_stream(self, name: str, mode: str) -> Iterator[Any]:
        if mode == "rb":
            with open_binary(join(self.folder, name)) as file:
                yield file
        else:
            with atomic_write(join(self.folder, name)) as file, SummingWriter(file) as summing:
                yield summing
            self.checksums[name] = summing.checksum

    def concat_path(self, folder: object, name: str) -> str:
        return name

    def rename(self, name: str, new_name: str) -> None:
        self.write(new_name, self.read(name))  # only the small metadata file is renamed
        self.checksums[new_name] = self.checksums.pop(name)
        self.rm_file(name)

    def exists(self, name: str) -> bool:
        return exists(join(self.folder, name))

    def rm_file(self, name: str) -> None:
        remove(join(self.folder, name))

    def read(self, name: str) -> bytes:
        with open_binary(join(self.folder, name)) as file:
            return file.read()

    def write(self, name: str, data: bytes) -> None:
        write_bytes(join(self.folder, name), data)


def _receipt(rank: int) -> str:
    """The file in which a rank tells rank 0 what it has written."""
    return f"rank-{rank}.written"
