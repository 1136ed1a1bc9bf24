"""Each private name of Ray is in the installed version, and a Ray without it is handled.

No test here starts a cluster.
"""

import fnmatch
import importlib
import json
import os
import re
import socket
import sys
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest
import ray
from ray._private import node, ray_constants, state, worker
from ray.autoscaler.v2 import schema, sdk, utils
from ray.experimental import internal_kv

import raydata_feed as rf
from raydata_feed.runtime import ray_internals as internals
from raydata_feed.runtime import session
from tests.promises import numbers

RAY, PACKAGE = Path(ray.__file__).parent, Path(rf.__file__).parent
HANDLE = SimpleNamespace(_actor_id=ray.ActorID.nil())


@pytest.fixture(autouse=True)
def restored(monkeypatch):
    """Undo what `prepare_embedded` does to this process."""
    for name in ("ENABLE_RAY_CLUSTER", "RAY_ENABLE_UV_RUN_RUNTIME_ENV"):
        assert hasattr(ray_constants, name)
        monkeypatch.setattr(ray_constants, name, True)
    for name in ("start_api_server", "start_monitor"):
        monkeypatch.setattr(node.Node, name, getattr(node.Node, name))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def remove(monkeypatch, name, whole_module):
    """Remove `module:attribute`, which fails unless the installed Ray has it."""
    module, path = name.split(":")
    owner, (*parents, last) = importlib.import_module(module), path.split(".")
    for parent in parents:
        owner = getattr(owner, parent)
    monkeypatch.delattr(owner if last in vars(owner) else type(owner), last)
    if whole_module:
        monkeypatch.setitem(sys.modules, module, None)


def enter_no_usage_report():
    with internals.no_usage_report():
        pass


def takes_shutdown_lock():
    with internals.shutdown_lock():
        return True


def pending_nodes():
    return internals.pending_nodes("unused")


REQUIRED = [
    ("ray._private.ray_constants:ENABLE_RAY_CLUSTER", internals.prepare_embedded, "ray.init"),
    ("ray._private.node:Node.start_api_server", internals.prepare_embedded, "ray.init"),
    ("ray._private.node:Node.start_api_server", enter_no_usage_report, "ray.init"),
    ("ray._private.services:find_gcs_addresses", internals.addresses_of_local_raylets, "RAY_ADD"),
]
OPTIONAL = [
    ("ray._private.utils:read_ray_address", internals.address_of_ray_start, ""),
    (
        "ray._private.accelerators:NvidiaGPUAcceleratorManager.get_current_node_num_accelerators",
        internals.visible_gpus,
        [],
    ),
    ("ray._private.worker:global_worker", internals.is_driver, True),
    ("ray._private.worker:SCRIPT_MODE", internals.is_driver, True),
    ("ray._private.worker:_connect_or_shutdown_lock", takes_shutdown_lock, True),
    ("ray._private.worker:global_worker.node", internals.spill_folders, None),
    ("ray._private.worker:disconnect", internals.flush_worker_output, None),
    ("ray._private.state:available_resources_per_node", internals.free_resources_by_node, {}),
    ("ray._private.state:actors", lambda: internals.actor_address(HANDLE), None),
    ("ray.util.client:ray.is_connected", internals.is_client, False),
    ("ray.autoscaler.v2.utils:is_autoscaler_v2", pending_nodes, 0),
    ("ray.autoscaler.v2.sdk:get_cluster_status", pending_nodes, 0),
    ("ray.experimental.internal_kv:_internal_kv_get", pending_nodes, 0),
]


@pytest.mark.parametrize("whole_module", [False, True])
@pytest.mark.parametrize(("name", "use", "advice"), REQUIRED)
def test_a_missing_name_with_no_safe_default_is_named(monkeypatch, name, use, advice, whole_module):
    remove(monkeypatch, name, whole_module)
    with pytest.raises(rf.ResourceError, match=f"has no {name.replace(':', '.')}, .*{advice}"):
        use()


@pytest.mark.parametrize("whole_module", [False, True])
@pytest.mark.parametrize(("name", "use", "default"), OPTIONAL)
def test_other_missing_names_have_safe_defaults(monkeypatch, name, use, default, whole_module):
    monkeypatch.setattr(utils, "is_autoscaler_v2", lambda: "internal_kv" not in name)
    if name.endswith("ray.is_connected"):  # That object forwards unknown names to the client.
        monkeypatch.setattr("ray.util.client.ray", SimpleNamespace(is_connected=lambda: True))
    remove(monkeypatch, name, whole_module)
    assert use() == default


@pytest.mark.parametrize(
    "name",
    [
        "ray._private.ray_constants:RAY_ENABLE_UV_RUN_RUNTIME_ENV",
        "ray._private.node:Node.start_monitor",
    ],
)
def test_an_embedded_cluster_can_do_without_these(monkeypatch, name):
    remove(monkeypatch, name, whole_module=False)
    internals.prepare_embedded()
    assert ray_constants.ENABLE_RAY_CLUSTER is False


def test_an_embedded_head_starts_no_dashboard_and_no_autoscaler():
    original, head = node.Node.start_api_server, SimpleNamespace()
    with pytest.raises(KeyError), internals.no_usage_report():
        assert node.Node.start_api_server is not original
        raise KeyError
    assert node.Node.start_api_server is original
    internals.prepare_embedded()
    node.Node.start_api_server(head, include_dashboard=False, raise_on_failure=False)
    node.Node.start_monitor(head)
    assert node.Node.webui_url.fget(head) is None
    assert not (ray_constants.ENABLE_RAY_CLUSTER or ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV)


def test_what_ray_knows_of_this_process(monkeypatch):
    assert internals.shutdown_lock() is worker._connect_or_shutdown_lock
    for mode in (worker.WORKER_MODE, worker.SCRIPT_MODE):
        monkeypatch.setattr(worker.global_worker, "mode", mode)
        assert internals.is_driver() == (mode == worker.SCRIPT_MODE)
    own = object.__new__(node.Node)
    own._session_dir = "/a[1]"
    monkeypatch.setattr(worker.global_worker, "node", own)
    spilled = f"/a[1]/{ray_constants.DEFAULT_OBJECT_PREFIX}_1"
    assert fnmatch.fnmatch(spilled, internals.spill_folders())


def test_what_ray_knows_of_this_machine(monkeypatch, tmp_path):
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    assert internals.address_of_ray_start() == ""
    (tmp_path / "ray").mkdir()
    ray._private.utils.write_ray_address("127.0.0.1:1")
    assert internals.address_of_ray_start() == "127.0.0.1:1"
    assert all(":" in address for address in internals.addresses_of_local_raylets())
    nvidia = ray._private.accelerators.NvidiaGPUAcceleratorManager
    assert len(internals.visible_gpus()) == nvidia.get_current_node_num_accelerators()
    for visible in ("", "NoDevFiles", "3,1"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        assert internals.visible_gpus() == nvidia.get_current_process_visible_accelerator_ids()


def test_entries_of_rays_tables_may_lack_an_address(monkeypatch):
    entry = {"NodeManagerAddress": "a", "NodeManagerPort": 1, "ObjectStoreSocketName": "b"}
    assert (internals.raylet_address(entry), internals.store_socket(entry)) == (("a", 1), "b")
    assert (internals.raylet_address({}), internals.store_socket({})) == (None, None)
    for entry, address in [({"Address": {"IPAddress": "a", "Port": 1}}, ("a", 1)), ({}, None)]:
        monkeypatch.setattr(state, "actors", lambda actor_id, entry=entry: entry)
        assert internals.actor_address(HANDLE) == address
        assert internals.actor_address(SimpleNamespace()) is None


@pytest.mark.parametrize(("kind", "pending"), [("gpu_node", 2), ("node_" + "a" * 56, None)])
def test_pending_nodes_are_read_from_either_autoscaler(monkeypatch, kind, pending):
    up = schema.NodeInfo("", kind, "", "")
    status = schema.ClusterStatus(idle_nodes=[up], pending_nodes=[up], pending_launches=[None])
    report = {"active_nodes": {kind: 1}, "pending_nodes": [0], "pending_launches": {kind: 1}}
    stored = {ray_constants.DEBUG_AUTOSCALING_STATUS: json.dumps({"autoscaler_report": report})}
    monkeypatch.setattr(sdk, "get_cluster_status", lambda address: status)
    monkeypatch.setattr(internal_kv, "_internal_kv_get", stored.get)
    for is_v2 in (False, True):
        monkeypatch.setattr(utils, "is_autoscaler_v2", lambda is_v2=is_v2: is_v2)
        assert pending_nodes() == pending
    del status.idle_nodes
    assert pending_nodes() == 0


@cache
def contents(file):
    (path,) = RAY.glob(file)
    return path.read_bytes()


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("_private/ray_constants.py", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"),
        ("_common/constants.py", internals.BLOCKING_GET_WARNING),
        ("_raylet.so", "free_objects_batch_size"),
        ("_raylet.so", internals.HEAD_RECONNECT_SECONDS.removeprefix("RAY_")),
        ("_raylet.so", "NodeManagerAddress"),
        ("_raylet.so", "NodeManagerPort"),
        ("_raylet.so", "ObjectStoreSocketName"),
        ("core/src/ray/raylet/raylet", internals.STORE_FILE_MARK + "XXXXXX"),
        ("core/src/ray/gcs/gcs_server", "killed by `ray.kill`"),
        ("actor.py", "def _actor_id("),
        ("_private/state.py", '"IPAddress"'),
        ("_private/state.py", '"Port"'),
        ("autoscaler/_private/monitor.py", '"autoscaler_report"'),
    ],
)
def test_ray_still_has_the_variables_keys_and_messages_that_are_read(file, text):
    assert text.encode() in contents(file)


def test_no_other_module_names_a_private_part_of_ray_or_uses_mocks():
    private = re.compile(r"\bray\.(\w+\.)*(_[a-z]|experimental|autoscaler|internal|util\.client)")
    documented = {"RAY_ADDRESS", "RAY_USE_TLS", "RAY_USAGE_STATS_ENABLED"}
    for path in PACKAGE.rglob("*.py"):
        text = path.read_text()
        assert "unittest" not in text, path
        if path.name != "ray_internals.py":
            assert not private.search(text), path
            assert not re.search(r"from ray\b\S* import (.*, )?_", text), path
            assert set(re.findall(r'"(RAY_\w+)"', text)) <= documented, path


@pytest.fixture
def no_session(monkeypatch):
    monkeypatch.setattr(session, "_own", session._Sessions())
    monkeypatch.setattr(session, "GatewaySession", lambda: pytest.fail("a gateway was started"))


def test_a_ray_client_address_is_refused_without_a_connection(monkeypatch, no_session):
    with socket.create_server(("127.0.0.1", 0)) as server:
        monkeypatch.setitem(os.environ, "RAY_ADDRESS", f"ray://127.0.0.1:{server.getsockname()[1]}")
        with pytest.raises(rf.ResourceError, match=r"is a ray:// address.*ray job submit"):
            list(numbers(2).batch(2).loader(1))
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert len(list(numbers(2).batch(2).loader(0))) == 1


def test_a_program_that_uses_ray_client_is_refused_without_a_call(monkeypatch, no_session):
    # `ray.init("ray://...")` leaves such a worker. Any other use of this one would raise.
    connected = SimpleNamespace(is_connected=lambda: True)
    monkeypatch.setattr(ray.util.client.ray.get_context(), "client_worker", connected)
    monkeypatch.setattr(ray, "is_initialized", lambda: pytest.fail("that asks the server"))
    with pytest.raises(rf.ResourceError, match=r'ray\.init\("ray://\.\.\."\).*Ray Client'):
        list(numbers(2).batch(2).loader(1))
    assert session.current() is None
