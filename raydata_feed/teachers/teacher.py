"""`Teacher`: the public description of a model whose knowledge a feed can add."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np

from raydata_feed.columns.arrays import as_array
from raydata_feed.columns.batch import Batch
from raydata_feed.columns.block import Block
from raydata_feed.columns.fit import as_columns, fit_inferred
from raydata_feed.columns.output import BatchSlice, batch_slicer
from raydata_feed.errors import ArgumentTypeError
from raydata_feed.primitives.arguments import (
    amount,
    field_names,
    require_fields,
    seconds,
    whole_number,
)
from raydata_feed.runtime.cluster.resources import ReplicaConfig, Resources
from raydata_feed.teachers.backend import ConnectedBackend, OwnBackend, Release, TeacherBackend
from raydata_feed.teachers.fingerprint import ModelFingerprint
from raydata_feed.teachers.knowledge import temperatures_of
from raydata_feed.teachers.packed import Segments, layout_of
from raydata_feed.teachers.packing_signs import checked_packed
from raydata_feed.teachers.spec import ReadyLoad, Spec
from raydata_feed.teachers.wrapped_loads import audit_of
from raydata_feed.usercode.function import UserCode
from raydata_feed.wire import MOST_REQUEST_BYTES

Names = str | Iterable[str]
Outputs = Names | Mapping[str, Any]
Labels = str | list[str] | tuple[str, ...] | None

_open: set["Serving"] = set()
"""Each goes on until it is closed, also if nobody keeps it."""


class Serving:
    """A teacher that others can reach, until this or the teacher is closed."""

    address: str
    """The name for `Teacher.connect`, or the "tcp://host:port" for `Teacher.remote`."""

    def __init__(self, address: str, service: TeacherBackend, end: Release) -> None:
        def on_release() -> None:
            _open.discard(self)
            end()

        self.address, self._release = address, service.hold(on_release)
        _open.add(self)

    def __repr__(self) -> str:
        return f"<Serving at {self.address}{'' if self in _open else ', closed'}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._release()


class Teacher:
    """A model whose outputs `Feed.distill` adds to the rows.

    Inside `with teacher:` it runs on replicas, which start when first needed. Outside, a loader
    with readers starts replicas for as long as it is open, and all else runs it in this process.

    Args:
        load: Runs once in each replica, and returns a function from a batch of the `inputs` to a
            dict of columns, with a row for each row. That runs without gradients.
        inputs: The fields that it sees; None is all.
        version: Names the model's weights and code. Caches and saved state are keyed on it.
        outputs: The names to keep, or a dict of name to form: None, a dtype such as "float16", a
            field type or a `TopK`.
        replicas, num_gpus, num_cpus, resources: How many actors, and what each holds. With no CPU
            of their own, they share the cores as threads.
        labels: Ray's label selector for the nodes that they may run on.
        batch_size, budget: The most rows of a call, and the most tokens, padding included.
        framework: Whether the batch has "numpy" arrays or "torch" tensors, on the CPU.
        timeout, load_timeout: Seconds for one call, and for `load`. By default replicas get 600
            and 1800, and there is no limit in this process.
        name: For messages; by default that of `load`.
        same_as: A cache refuses a model other than the one that filled it, and its error gives
            that one's label. Pass the label, or a list of them, if the models are the same.
    """

    _backend: TeacherBackend

    def __init__(
        self,
        load: Callable[[], Callable[[Batch], Mapping[str, Any]]],
        inputs: Names | None,
        *,
        version: str | int,
        outputs: Outputs | None = None,
        replicas: int = 1,
        num_gpus: float = 0,
        batch_size: int = 32,
        budget: int | None = None,
        framework: str = "numpy",
        num_cpus: float = 0,
        resources: Mapping[str, float] | None = None,
        labels: Mapping[str, str] | None = None,
        timeout: float | None = None,
        load_timeout: float | None = None,
        name: str | None = None,
        same_as: Labels = None,
    ) -> None:
        code = UserCode(load, "Teacher")
        _require_no_arguments(load)
        model = (
            load.fingerprint() if isinstance(load, ReadyLoad) else ModelFingerprint.of_code(code)
        )
        spec = Spec.of(
            name or code.name, version, inputs, outputs, batch_size, budget, framework, model
        ).same_as(same_as)
        if isinstance(load, ReadyLoad):
            spec = replace(spec, bound=load.bound(), audit=load.audit(), is_ready_made=True)
        else:
            spec = replace(spec, bound=code.bound, audit=audit_of(load))
        replica_config = ReplicaConfig(
            str(spec),
            whole_number("replicas", replicas, 1),
            Resources.of(
                "", resources, labels, CPU=("num_cpus", num_cpus), GPU=("num_gpus", num_gpus)
            ),
            _seconds("timeout", timeout),
            _seconds("load_timeout", load_timeout),
        )
        self._backend = OwnBackend(spec, replica_config, code)

    @classmethod
    def connect(cls, name: str, *, timeout: float = 10.0, same_as: Labels = None) -> "Teacher":
        """The teacher that a job on this Ray cluster serves as `name`, within `timeout` seconds."""
        teacher = cls.__new__(cls)
        teacher._backend = ConnectedBackend.find(_name(name), amount("timeout", timeout) or 0)
        teacher._backend.spec = teacher._backend.spec.same_as(same_as)
        return teacher

    @classmethod
    def remote(
        cls,
        address: str,
        inputs: Names,
        outputs: Outputs,
        *,
        version: str | int,
        replicas: int = 1,
        batch_size: int = 32,
        budget: int | None = None,
        timeout: float = 60.0,
        same_as: Labels = None,
    ) -> "Teacher":
        """A Propeller server as a teacher. Slots have no names, so the order of the fields counts.

        Each of the `replicas` keeps one request under way, for at most `timeout` seconds. A cache
        knows the model by its address, so one that has moved needs `same_as`.
        """
        from raydata_feed.teachers.slotted import RemoteModel
        from raydata_feed.wire.client import tcp_address

        address, inputs = tcp_address(address), field_names("inputs", inputs)
        model = ModelFingerprint.of(address, {}, {})
        spec = Spec.of(address, version, inputs, outputs, batch_size, budget, "numpy", model)
        spec = spec.same_as(same_as)
        if spec.outputs is None or (limit := _seconds("timeout", timeout)) is None:
            raise ArgumentTypeError("a remote teacher needs outputs and a timeout, not None")
        code = UserCode(partial(RemoteModel, address, spec.outputs, limit), "Teacher")
        count = whole_number("replicas", replicas, 1)
        replica_config = ReplicaConfig(str(spec), count, Resources(), float("inf"), None)
        teacher = cls.__new__(cls)
        teacher._backend = OwnBackend(spec, replica_config, code)
        return teacher

    def __repr__(self) -> str:
        return f"<rf.T{str(self._backend.spec)[1:]}>"

    def __enter__(self) -> Self:
        self._backend.hold()
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __call__(self, batch: Any, *, packed: bool | None = None) -> Batch:
        """The outputs for a batch, or any dict of columns or table, in the teacher's framework.

        The segments of packed rows are scored as `distill` scores them, also with `packed`.
        """
        spec, ids = self._backend.spec, getattr(batch, "row_ids", None)
        if isinstance(batch, Mapping):
            spec.require_inputs(batch, "the batch")
            batch = {name: batch[name] for name in _with_marks(spec.inputs, batch)}
        given = as_columns(batch, "the batch")
        spec.require_inputs(given, "the batch")
        given = {name: given[name] for name in _with_marks(spec.inputs, given)}
        columns = fit_inferred(given, "the batch", "row {}".format)
        rows = len(next(iter(columns.values())))
        ids = as_array(ids) if ids is not None and len(ids) == rows else np.arange(rows)
        block = Block(columns, ids)
        if layout := layout_of(block, spec, "the batch", None, checked_packed(packed))[0]:
            segments = Segments(block, layout, spec)
            scored = self._backend.score(segments.rows(), arrays=layout.arrays)
            knowledge = segments.packed(scored.columns, segments.per_token(scored.columns))
        else:
            knowledge = self._backend.score(spec.sees(block, "the batch")).columns
        made = batch_slicer(Block(knowledge, ids), spec.framework)(BatchSlice.alone(0, rows))
        made.temperatures = temperatures_of(spec, rows)
        return made  # type: ignore[no-any-return]

    @property
    def version(self) -> str | int:
        return self._backend.spec.version

    @property
    def replicas(self) -> int:
        return self._backend.replicas

    def start(self) -> Self:
        """Start the replicas now, and wait until they have loaded the model. `close` stops them."""
        self._backend.acquire(warm=True, wait=True)
        return self

    def resize(self, replicas: int) -> None:
        """Add or remove replicas, also in mid-epoch. It waits until new ones have loaded."""
        self._backend.resize(whole_number("replicas", replicas, 1))

    def close(self) -> None:
        """Stop its replicas and servers, and let go of the model. It can be used again."""
        self._backend.close()

    def serve(self, name: str) -> Serving:
        """Let other jobs on this Ray cluster `connect` to it. Returns once the model has loaded."""
        service = self._backend
        link, release = service.acquire(warm=False)
        try:
            serving = Serving(name, service, link.publish(_name(name), service.spec))
        finally:
            release()
        return _when_loaded(serving, service)

    def listen(
        self,
        port: int,
        host: str = "127.0.0.1",
        *,
        text: Names = (),
        max_request_bytes: int = MOST_REQUEST_BYTES,
    ) -> Serving:
        """Answer Propeller's clients. Returns once the model has loaded.

        Args:
            port: 0 picks a free one, which the result's `address` tells.
            host: Anyone who can reach this address can use the model; there is no authentication.
            text: The inputs that are text, each sent as rows of UTF-8 filled up with zeros.
        """
        from raydata_feed.teachers.slotted import answer_slots
        from raydata_feed.wire.server import Server

        service, texts = self._backend, field_names("text", text) if text else ()
        require_fields(texts, service.spec.inputs or texts, "text=", f"inputs= of {service.spec}")
        port = whole_number("port", port, bits=16)
        most = whole_number("max_request_bytes", max_request_bytes, 1, bits=31)
        link, release = service.acquire(warm=False)
        score = partial(service.score, ask=link.ask, is_from_slots=True)
        answer = partial(answer_slots, score, service.spec, texts)
        try:
            server = Server(host, port, answer, most)
            serving = Serving(server.address, service, server.close)
        finally:
            release()
        return _when_loaded(serving, service)


def _with_marks(inputs: tuple[str, ...] | None, fields: Mapping[str, Any]) -> list[str]:
    """Name the inputs, and the fields that tell whether the rows are packed."""
    return [*(inputs or fields), *(name for name in ("segment_ids", "positions") if name in fields)]


def _when_loaded(serving: Serving, service: TeacherBackend) -> Serving:
    try:
        service.handle().prepare(wait=True)
    except BaseException:
        serving.close()
        raise
    return serving


def _require_no_arguments(load: Any) -> None:
    try:
        is_module = hasattr(load, "forward") and not isinstance(load, type)
        inspect.signature(load.forward if is_module else load).bind()
    except TypeError:
        raise ArgumentTypeError(
            "load takes no argument, and returns the function that scores a batch; for a function "
            "that needs no loading, pass lambda: function"
        ) from None
    except ValueError:
        pass  # A built-in with no signature.


def _name(name: Any) -> str:
    if not isinstance(name, str) or not name:
        raise ArgumentTypeError(f"a teacher's name must be a str that is not empty, not {name!r}")
    return name


def _seconds(name: str, value: Any) -> float | None:
    return None if value is None else seconds(name, value)
