import gc
import importlib.util
from pathlib import Path

import pytest
import torch

if importlib.util.find_spec("hypothesis"):  # tests/device runs on a GPU image, which has pytest and no more
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
    settings.load_profile("seeded")
torch.set_num_threads(1)

SLOW_FIXTURES = {"browser", "from_hub"}


def pytest_addoption(parser, pluginmanager):
    if not pluginmanager.has_plugin("timeout"):
        parser.addini("timeout", "has no effect, since pytest-timeout is not installed")
    parser.addoption("--device", choices=["simulated", "cuda"], help="run tests/device, on this device")


def pytest_configure(config):
    if not config.pluginmanager.has_plugin("timeout"):
        config.addinivalue_line("markers", "timeout: has no effect, since pytest-timeout is not installed")


def pytest_ignore_collect(collection_path, config):
    """The simulated device cannot be unloaded, so its tests run only when asked for, as test_device.py does."""
    return (collection_path.parent == Path(__file__).with_name("device") and not config.getoption("device")) or None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark as slow each test that opens a browser or loads a model of the hub, before `-m` selects."""
    for item in items:
        if SLOW_FIXTURES.intersection(getattr(item, "fixturenames", ())):
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    """What has been imported by now stays to the end, so the collector need not walk it again and again."""
    gc.freeze()


@pytest.fixture(scope="session")
def shared():
    """The folder of public sample files beside the checkout. A test that asks for it skips without it."""
    folder = Path(__file__).parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("no ../shared folder")
    return folder


@pytest.fixture(scope="session")
def from_hub():
    """Gives back the name of a model on the Hugging Face hub, or skips if it is neither cached nor in reach."""
    hub = pytest.importorskip("huggingface_hub")

    def available(name):
        if not isinstance(hub.try_to_load_from_cache(name, "model.safetensors"), str):
            try:
                hub.get_hf_file_metadata(hub.hf_hub_url(name, "config.json"), timeout=30)
            except Exception as error:  # its type depends on the hub's HTTP library
                pytest.skip(f"{name} is not cached, and the hub cannot be reached: {type(error).__name__}: {error}")
        return name

    return available


@pytest.fixture(autouse=True)
def _distributions_validate():
    """The first `torch.compile` in a process turns their checks off for good, so results would depend on the order."""
    torch.distributions.Distribution.set_default_validate_args(True)
