import signal
from collections import Counter
from pathlib import Path

import pytest

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="run all cases of every test")


def pytest_itemcollected(item):
    if item.get_closest_marker("allows_fit_warnings"):
        item.add_marker(pytest.mark.filterwarnings("ignore::gajax.FitWarning"))


def pytest_collection_modifyitems(config, items):
    """Deselect the cases of a test marked `exhaustive` that its `cases` slice leaves out."""
    if config.getoption("--exhaustive"):
        return
    counts = Counter(item.function for item in items)
    indices, deselected_items = Counter(), []
    for item in items:
        if marker := item.get_closest_marker("exhaustive"):
            selected_indices = range(counts[item.function])[marker.kwargs.get("cases", slice(0))]
            if indices[item.function] not in selected_indices:
                deselected_items.append(item)
        indices[item.function] += 1
    config.hook.pytest_deselected(items=deselected_items)
    items[:] = [item for item in items if item not in deselected_items]


@pytest.fixture
def ctrl_c():
    """Install the default SIGINT handler, as a shell starts background jobs with it ignored."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED_DATA.is_dir():
        pytest.skip("the public data sets are not in ../shared/data")
    return SHARED_DATA
