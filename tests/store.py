"""An object store as fsspec's clients present one: reads come in blocks, and an object appears when it is closed."""

import datetime
import uuid

import fsspec
from fsspec.spec import AbstractBufferedFile, AbstractFileSystem


class ObjectStore(AbstractFileSystem):
    """Its `modes` are those that it takes. It takes "ab" and overwrites all the same, unless it `appends`."""

    protocol = "objects"
    cachable = False
    current = None

    def __init__(self):
        super().__init__()
        if ObjectStore.current is not None:  # every client sees one store
            self.__dict__ = ObjectStore.current.__dict__
            return
        self.objects, self.modes, self.appends = {}, {"rb", "wb", "ab", "xb"}, False
        self.fetched, self.cache_type = 0, "readahead"
        self.on_fetch = lambda path, data: data
        self.on_missing = lambda path: None
        self.age = datetime.timedelta()

    def ls(self, path, detail=True, **kwargs):
        path = self._strip_protocol(path)
        names = [name for name in list(self.objects) if name.rpartition("/")[0] == path]
        return [self.info(name) for name in names] if detail else names

    def info(self, path, **kwargs):
        if path in self.objects:
            return {"name": path, "type": "file", "size": len(self.objects[path])}
        if not self.ls(path, detail=False):
            raise FileNotFoundError(path)
        return {"name": path, "type": "directory", "size": 0}

    def exists(self, path, **kwargs):
        if not (found := super().exists(path)):
            self.on_missing(path)
        return found

    def modified(self, path):
        return datetime.datetime.now(datetime.UTC) - self.age

    def mv(self, source, target):
        self.objects[target] = self.objects.pop(source)

    def rm_file(self, path):
        self.info(path)
        del self.objects[path]

    def _open(self, path, mode="rb", block_size=None, **kwargs):
        if mode not in self.modes:
            raise NotImplementedError("File mode not supported")
        return Object(self, path, mode, block_size, cache_type=self.cache_type)


class Object(AbstractBufferedFile):
    def _fetch_range(self, start, end):
        data = self.fs.objects[self.path][start:end]
        self.fs.fetched += len(data)
        return self.fs.on_fetch(self.path, data)

    def _upload_chunk(self, final=False):
        if not final:
            return False
        data, objects = self.buffer.getvalue(), self.fs.objects
        if self.mode == "xb" and objects.setdefault(self.path, data) is not data:
            raise FileExistsError(self.path)
        objects[self.path] = (objects.get(self.path, b"") if self.mode == "ab" and self.fs.appends else b"") + data
        return True


def new_store():
    """An empty store, and the URL of a folder in it."""
    fsspec.register_implementation("objects", ObjectStore)
    ObjectStore.current = None
    ObjectStore.current = ObjectStore()
    return ObjectStore.current, f"objects://{uuid.uuid4()}"
