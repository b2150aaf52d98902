"""Typed manifests, a sampler for iterable datasets, exact video time, and a threaded map."""

from sapwood.data.casting import cast
from sapwood.data.errors import ManifestError
from sapwood.data.fields import DataclassFieldCaster, field
from sapwood.data.reading import read_csv
from sapwood.data.sampler import MultiProcessSampler
from sapwood.data.threads import thread_map
from sapwood.data.video import pts_to_secs, secs_to_pts, thwc_to_cthw
from sapwood.data.writing import write_csv

__all__ = [
    "DataclassFieldCaster",
    "ManifestError",
    "MultiProcessSampler",
    "cast",
    "field",
    "pts_to_secs",
    "read_csv",
    "secs_to_pts",
    "thread_map",
    "thwc_to_cthw",
    "write_csv",
]
