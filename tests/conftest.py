import gc
import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from tests.processes import missing

pytest.register_assert_rewrite("tests.promises")

if os.environ.get("PYTEST_XDIST_WORKER"):  # Threads that spin would only hinder each other.
    os.environ.setdefault("OMP_NUM_THREADS", "1")

SHARED = Path(__file__).parents[2] / "shared"
REUSING_READERS = {"columns", "image", "loading", "sources", "steps", "storage", "writing"}
"""The tests in these folders are about what readers make, and not about how they start or end."""


@pytest.fixture(scope="session", autouse=True)
def private_ray(tmp_path_factory):
    """Every cluster of the tests stays on loopback, and keeps its token in a home of its own."""
    home = tmp_path_factory.mktemp("home")
    # Without this file a Ray head asks the cloud metadata addresses where it runs.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface")))
        patch.setenv("HOME", str(home))
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        patch.setenv("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
        # Ray's workers yield to all other processes, so a test beside this one could starve them.
        patch.setenv("RAY_worker_niceness", "0")
        # Ray's log thread asks the head how to print the autoscaler's first line. If a test has
        # just killed the head, that holds the program's exit for a minute.
        patch.setenv("RAY_SCHEDULER_EVENTS", "0")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("RAY_ADDRESS", "local")
        yield


@pytest.fixture(scope="session", autouse=True)
def no_wait_for_the_disk():
    """A flush matters only if the machine dies. Actors and scripts still make theirs."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", os.fstat)
        yield


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="skip what is slow or starts a process")
    parser.addoption("--all-readers", action="store_true", help="start a new reader for each case")


def pytest_configure(config):
    config.addinivalue_line("markers", "new_readers: each pool starts readers of its own")
    if config.getoption("quick"):
        from tests import promises

        promises.IS_QUICK = True


def pytest_collection_modifyitems(config, items):
    if config.getoption("quick"):
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.fixture(scope="session", autouse=True)
def no_process_if_quick(pytestconfig):
    """With `--quick`, a test is skipped as soon as it would start Ray or another Python."""
    start = subprocess.Popen.__init__

    def start_unless_python(process, command, *arguments, **options):
        if not isinstance(command, str) and str(command[0]).startswith(sys.prefix):
            pytest.skip("it starts a process")
        start(process, command, *arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        if pytestconfig.getoption("quick"):
            patch.setattr(subprocess.Popen, "__init__", start_unless_python)
        yield


@pytest.fixture(autouse=True)
def reader_for_the_first_case(request):
    """A reader takes seconds to start, and the cases of one test travel to it in the same way."""
    from tests import promises

    case = getattr(request.node, "callspec", None)
    is_later = case and any(case.indices.values()) and not request.config.getoption("all_readers")
    promises.DEFAULT_READERS = () if is_later else (1,)


@pytest.fixture(scope="module")
def spare_readers():
    """Each file starts with none, so its first program is loaded by a new process."""
    from tests.reused_readers import SpareReaders

    with closing(SpareReaders()) as spares:
        yield spares


@pytest.fixture
def reused_readers(spare_readers):
    with spare_readers.in_use():
        yield


@pytest.fixture(autouse=True)
def reused_readers_by_folder(request):
    needs_new = request.node.get_closest_marker("new_readers") or request.config.option.all_readers
    if request.path.parent.name in REUSING_READERS and not needs_new:
        request.getfixturevalue("reused_readers")


@pytest.fixture(autouse=True)
def no_other_test_module(request):
    """Other test files count as installed, or each pool would be sent the globals of them all."""
    from raydata_feed.shipping import own_code

    is_own_file, tests = own_code._is_own_file, str(Path(__file__).parent)

    def is_own_and_no_other_test(file):
        is_test = file.startswith(tests) and os.path.basename(file).startswith("test_")
        return file == str(request.path) if is_test else is_own_file(file)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(own_code, "_is_own_file", is_own_and_no_other_test)
        yield


def pytest_collection_finish():
    gc.freeze()  # Or each full collection walks all of torch.


@pytest.fixture
def same_cluster():
    """An environment in which a script uses this process's embedded cluster, which is quicker."""
    from raydata_feed.runtime.session import connect

    return os.environ | {"RAY_ADDRESS": connect().cluster.address}


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr("raydata_feed.writing.planner.SHARD_BYTES", 20_000)


@pytest.fixture
def sst2():
    folder = SHARED / "data" / "text"
    if not folder.exists():
        missing("SST-2 is not in ../shared/data/text")
    return folder / "sst2_train_20k.tsv", folder / "sst2_dev.tsv"


@pytest.fixture
def graph_data():
    folder = SHARED / "data" / "graphs"
    if not folder.exists():
        missing("MUTAG and PROTEINS are not in ../shared/data/graphs")
    return folder
