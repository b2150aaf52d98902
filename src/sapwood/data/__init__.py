"""Typed manifests, a sampler for iterable datasets, exact video time, and a threaded map."""

from sapwood.data.errors import ManifestError
from sapwood.data.manifests.reading import read_csv
from sapwood.data.manifests.writing import write_csv
from sapwood.data.sampler import MultiProcessSampler
from sapwood.data.threads import thread_map
from sapwood.data.values.casting import cast
from sapwood.data.values.fields import DataclassFieldCaster, field
from sapwood.data.video import pts_to_secs, secs_to_pts, thwc_to_cthw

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
