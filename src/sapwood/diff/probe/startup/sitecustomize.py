"""Python runs this file as it starts, since `sapwood diff` puts this folder on PYTHONPATH.

That reaches every process of a command: a launcher's ranks, spawned children, and a Python that has no Sapwood.
"""

import importlib
import importlib.util
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(_HERE)))


def _load_sapwood() -> None:
    """Import the command's own Sapwood, and none of the packages that are installed beside it."""
    spec = importlib.util.spec_from_file_location("sapwood", os.path.join(_PACKAGE, "__init__.py"))
    assert spec is not None and spec.loader is not None
    sys.modules["sapwood"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["sapwood"])


def _run_the_environments_own() -> None:
    """Run the `sitecustomize` that this one hides, if there is one."""
    ours = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__) is None:
        sys.modules[__name__] = ours
    else:
        importlib.import_module(__name__)


if __name__ == "sitecustomize":
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    _run_the_environments_own()
    if sys.version_info >= (3, 11):  # noqa: UP036  (a command may run any Python)
        _load_sapwood()
        importlib.import_module("sapwood.diff.probe.process").attach()
