"""This module holds `Teacher`, which describes a model whose outputs a feed can add."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any, Literal, Self

from raydata_feed.columns.batch import Batch
from raydata_feed.errors import ArgumentTypeError
from raydata_feed.primitives.arguments import (
    amount,
    field_names,
    require_fields,
    seconds,
    whole_number,
)
from raydata_feed.primitives.interfaces import SupportsArrowStream
from raydata_feed.runtime.cluster.resources import ReplicaConfig, Resources
from raydata_feed.teachers.backend import ConnectedBackend, OwnBackend, TeacherBackend
from raydata_feed.teachers.direct_call import DirectCall
from raydata_feed.teachers.fingerprint import ModelFingerprint
from raydata_feed.teachers.forms import GivenForms
from raydata_feed.teachers.serving import Serving, serve_by_name, serve_on_port
from raydata_feed.teachers.spec import ReadyLoad, Spec
from raydata_feed.teachers.wrapped_loads import audit_of
from raydata_feed.usercode.function import UserCode
from raydata_feed.wire import MOST_REQUEST_BYTES


class Teacher:
    """A teacher is a model whose outputs `Feed.distill` adds to the rows of a feed.

    Making one loads nothing. A loader with readers runs the model on replicas, which are Ray actors
    that start when they are first needed and stop when the loader closes. Anything else runs it in
    this process. Inside `with teacher:`, or after `start` or `submit`, all uses share one set of
    replicas.

    Args:
        load: A function with no arguments that loads the model, once in each replica. It returns a
            function from a `Batch` of the inputs to a dict of columns, with an entry for each row.
            That function runs without gradients.
        inputs: The fields that the model gets. None gives it all fields.
        version: A name for the model's weights and code, on which caches and saved state are keyed.
            Change it when either changes.
        outputs: The names of the outputs to keep, or a dict of name to form. A form is None to keep
            the output as it is, a dtype such as `"float16"`, a field type, a `TopK`, a `Sampled`
            or a `NextToken`. For several forms of one output, give a list, or a dict of new name to
            form. By default all outputs are kept.
        replicas: The number of replicas.
        num_gpus: The GPUs that Ray reserves for each replica.
        batch_size: The most rows in one call of the model.
        budget: The most tokens in one call, counted as its rows times its longest row.
        framework: Whether the model gets "numpy" arrays or "torch" tensors, which are on the CPU.
        num_cpus: The CPUs that Ray reserves for each replica. With 0, the replicas divide the
            machine's cores as threads.
        resources: Other Ray resources to reserve for each replica, as in `{"memory": 2**30}`.
        labels: Ray's label selector for the nodes that may run replicas, as in
            `{"role": "!trainer"}`.
        timeout: The seconds that one call may take. By default a replica gets 600, and there is no
            limit in this process.
        load_timeout: The seconds that `load` may take. By default a replica gets 1800, and there is
            no limit in this process.
        name: The teacher's name in messages. By default it is that of `load`.
        same_as: A cache refuses any model but the one that filled it, and its error gives a label
            for that model. If the two are the same after all, pass the label, or a list of labels.

    Raises:
        ArgumentError: `load` needs arguments, or an argument has the wrong type or value. When the
            model is first needed, it means that `load` returned no function.

    Example:
        >>> def load():
        ...     weights = np.array([1.0, 10.0])
        ...     return lambda batch: {"score": batch["x"] @ weights}
        >>> teacher = rf.Teacher(load, inputs=["x"], version="v1", outputs={"score": "float16"})
        >>> feed = rf.from_arrays({"x": np.eye(2)}).distill(teacher).batch(2)
        >>> [batch["score"] for batch in feed.loader(num_workers=0)]
        [array([ 1., 10.], dtype=float16)]
    """

    _backend: TeacherBackend

    def __init__(
        self,
        load: Callable[[], Callable[[Batch], Mapping[str, Any]]],
        inputs: str | Iterable[str] | None,
        *,
        version: str | int,
        outputs: str | Iterable[str] | Mapping[str, GivenForms] | None = None,
        replicas: int = 1,
        num_gpus: float = 0,
        batch_size: int = 32,
        budget: int | None = None,
        framework: Literal["numpy", "torch"] = "numpy",
        num_cpus: float = 0,
        resources: Mapping[str, float] | None = None,
        labels: Mapping[str, str] | None = None,
        timeout: float | None = None,
        load_timeout: float | None = None,
        name: str | None = None,
        same_as: str | list[str] | tuple[str, ...] | None = None,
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
    def connect(
        cls,
        name: str,
        *,
        timeout: float = 10.0,
        same_as: str | list[str] | tuple[str, ...] | None = None,
    ) -> Teacher:
        """Return the teacher that a job on this Ray cluster offers with `Teacher.serve`.

        Args:
            name: The name under which the teacher is served.
            timeout: The seconds to wait for that name to appear.
            same_as: A cache refuses any model but the one that filled it, and its error gives a
                label for that model. If the two are the same after all, pass the label, or a list
                of labels.

        Returns:
            A teacher that uses the serving job's replicas. Closing it leaves them running.

        Raises:
            ArgumentError: An argument has the wrong type or value.
            TeacherError: No teacher is served under that name within `timeout` seconds.
            ResourceError: The Ray cluster cannot be reached.
        """
        teacher = cls.__new__(cls)
        teacher._backend = ConnectedBackend.find(_name(name), amount("timeout", timeout) or 0)
        teacher._backend.spec = teacher._backend.spec.same_as(same_as)
        return teacher

    @classmethod
    def remote(
        cls,
        address: str,
        inputs: str | Iterable[str],
        outputs: str | Iterable[str] | Mapping[str, GivenForms],
        *,
        version: str | int,
        replicas: int = 1,
        batch_size: int = 32,
        budget: int | None = None,
        timeout: float = 60.0,
        same_as: str | list[str] | tuple[str, ...] | None = None,
    ) -> Teacher:
        """Return a teacher that asks a model server over TCP, with Propeller's protocol.

        `Teacher.listen` starts such a server. The protocol sends arrays with no names, so the order
        of `inputs` and `outputs` must be the server's. Nothing is sent until the teacher is used.

        Args:
            address: The server's address, as `tcp://host:port`. A cache knows the model by it, so a
                server that has moved needs `same_as`.
            inputs: The fields to send, in order.
            outputs: A name for each array of the reply, in order, or a dict of name to form. The
                forms are those of `Teacher`.
            version: A name for the model's weights and code, on which caches and saved state are
                keyed.
            replicas: The number of Ray actors that send a loader's requests, each one at a time.
            batch_size: The most rows in one request.
            budget: The most tokens in one request, counted as its rows times its longest row.
            timeout: The seconds that one request may take.
            same_as: A cache refuses any model but the one that filled it, and its error gives a
                label for that model. If the two are the same after all, pass the label, or a list
                of labels.

        Returns:
            A teacher that is used like any other.

        Raises:
            ArgumentError: An argument has the wrong type or value.
            TeacherError: When the teacher is used, the server replies with an error or keeps
                hanging up.
            SchemaError: When the teacher is used, an input cannot be sent as an array, or the reply
                does not fit `outputs`.
            TimeoutError: When the teacher is used, the server gives no reply within `timeout`.
        """
        from raydata_feed.teachers.slotted import RemoteModel
        from raydata_feed.wire.client import tcp_address

        address, inputs = tcp_address(address), field_names("inputs", inputs)
        model = ModelFingerprint.of(address, {}, {})
        spec = Spec.of(address, version, inputs, outputs, batch_size, budget, "numpy", model)
        spec = spec.same_as(same_as)
        if not spec.wanted or (limit := _seconds("timeout", timeout)) is None:
            raise ArgumentTypeError("a remote teacher needs outputs and a timeout, not None")
        code = UserCode(partial(RemoteModel, address, spec.outputs, limit), "Teacher")
        count = whole_number("replicas", replicas, 1)
        replica_config = ReplicaConfig(str(spec), count, Resources(), float("inf"), None)
        teacher = cls.__new__(cls)
        teacher._backend = OwnBackend(spec, replica_config, code)
        return teacher

    @classmethod
    def vllm(
        cls,
        url: str,
        model: str,
        inputs: str | Iterable[str],
        *,
        version: str | int,
        outputs: Mapping[str, GivenForms],
        api_key: str | None = None,
        replicas: int = 2,
        batch_size: int = 32,
        budget: int | None = None,
        retries: int = 6,
        timeout: float = 600.0,
        framework: Literal["numpy", "torch"] = "numpy",
        same_as: str | list[str] | tuple[str, ...] | None = None,
    ) -> Teacher:
        """Return a teacher that has a vLLM server score token ids, through its completions route.

        It gives the same fields as `rf.huggingface.causal_lm` does for that model. Each row is one
        request, and at most `replicas` times `batch_size` are in flight. Nothing is sent until the
        teacher is used.

        Args:
            url: The server's address, such as `http://127.0.0.1:8000`, with or without `/v1`.
            model: The name under which the model is served. A cache knows the model by it.
            inputs: The field with the token ids, and perhaps the one with their attention mask.
            version: A name for the model's weights, on which caches and saved state are keyed.
            outputs: A dict from "logits" to a `TopK` with no temperature, a `NextToken`, or a list
                or dict of those. The server allows a k of up to 20, or its `--max-logprobs`.
            api_key: The server's key, by default the environment variable `VLLM_API_KEY`. It is
                never shown or stored, so a pickled copy of the teacher needs that variable.
            replicas: The number of Ray actors that send a loader's requests.
            batch_size: The most rows in one call, all of which are sent at once.
            budget: The most tokens in one call, counted as its rows times its longest row.
            retries: How often a request is repeated, with growing pauses, if the server cannot be
                reached, is busy or has failed.
            timeout: The seconds that one call may take, with all its retries.
            framework: Whether calling the teacher returns "numpy" arrays or "torch" tensors.
            same_as: A cache refuses any model but the one that filled it, and its error gives a
                label for that model. If the two are the same after all, pass the label, or a list
                of labels.

        Returns:
            A teacher that is used like any other.

        Raises:
            ArgumentError: An argument has the wrong type or value, or `outputs` asks for something
                that the server cannot give.
            SchemaError: When the teacher is used, an input is not token ids, or a row is over the
                server's context.
            TeacherError: When the teacher is used, the server cannot be reached, refuses a request,
                or answers with something other than the row's scores.
            TimeoutError: When the teacher is used, a call passes `timeout`.

        Example:
            >>> forms = {"logits": [rf.TopK(20), rf.NextToken()]}
            >>> url = "http://127.0.0.1:8000"
            >>> rf.Teacher.vllm(url, "Qwen/Qwen3-32B", inputs=["ids"], version=1, outputs=forms)
            <rf.Teacher Qwen/Qwen3-32B (version 1)>
        """
        from raydata_feed.teachers.vllm import VllmLoad

        return cls(
            VllmLoad.of(url, api_key, model, outputs, batch_size, retries, timeout),
            inputs,
            version=version,
            outputs=outputs,
            replicas=replicas,
            batch_size=batch_size,
            budget=budget,
            framework=framework,
            timeout=float("inf"),  # The model keeps its own deadline, and can name the row.
            name=model,
            same_as=same_as,
        )

    def __repr__(self) -> str:
        return f"<rf.T{str(self._backend.spec)[1:]}>"

    def __enter__(self) -> Self:
        self._backend.hold()
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __call__(
        self, batch: Mapping[str, Any] | SupportsArrowStream, *, packed: bool | None = None
    ) -> Batch:
        """Return the model's outputs for some rows, outside any feed and with no cache.

        Each segment of a packed row is scored alone, as in `Feed.distill`. An exception of the
        model is raised as it is.

        Args:
            batch: A `Batch`, a dict of columns, an Arrow table or a data frame that has the
                teacher's inputs.
            packed: Whether each row holds several sequences. By default its fields must show that.

        Returns:
            A `Batch` of the outputs alone, in the teacher's framework.

        Raises:
            ArgumentError: `batch` is neither a dict of columns nor a table.
            SchemaError: An input is missing, a row is over the `budget`, or the model's result has
                the wrong rows, fields or types.
            TeacherError: The replicas keep dying, or the teacher's server is gone.
            ResourceError: The cluster has no room for the replicas.
            TimeoutError: The call or `load` has passed its timeout.

        Example:
            >>> def load():
            ...     return lambda batch: {"length": [len(text) for text in batch["text"]]}
            >>> rf.Teacher(load, ["text"], version=1)({"text": ["a", "abc"]})["length"]
            array([1, 3])
        """
        return DirectCall(self._backend, batch, packed).run()

    def submit(
        self, batch: Mapping[str, Any] | SupportsArrowStream, *, packed: bool | None = None
    ) -> Future[Batch]:
        """Begin `teacher(batch)` on the replicas, and return a future of its result at once.

        The first call starts the replicas in the background, and they run until `close`. The inputs
        are copied, so the batch may be changed or reused as soon as this returns.

        Args:
            batch: A `Batch`, a dict of columns, an Arrow table or a data frame that has the
                teacher's inputs. Its tensors may be on any device, and may require gradients.
            packed: Whether each row holds several sequences. By default its fields must show that.

        Returns:
            A `concurrent.futures.Future`, whose `result()` returns or raises what `teacher(batch)`
            would. It raises a `TeacherError` if the teacher is closed first. Until it is done, it
            can be cancelled.

        Example:
            >>> def load():
            ...     return lambda batch: {"length": [len(text) for text in batch["text"]]}
            >>> with rf.Teacher(load, ["text"], version=1) as teacher:
            ...     future = teacher.submit({"text": ["a", "abc"]})
            ...     future.result()["length"]
            array([1, 3])
        """
        try:
            call = DirectCall(self._backend, batch, packed)
            call.copy_inputs()
        except Exception as error:
            error.add_note(f"The batch was submitted to {self._backend.spec}.")
            failed: Future[Batch] = Future()
            failed.set_exception(error)
            return failed
        return self._backend.submit(call.run)

    @property
    def version(self) -> str | int:
        """Return the version that names the model's weights and code."""
        return self._backend.spec.version

    @property
    def replicas(self) -> int:
        """Return the number of replicas that the teacher has, or will have once it starts."""
        return self._backend.replicas

    def start(self) -> Self:
        """Start the replicas now, and wait until they have loaded the model.

        They run until `close`. An exception of `load` is raised as it is.

        Returns:
            This teacher.

        Raises:
            ResourceError: Ray cannot start, or has no room for the replicas.
            TeacherError: The replicas keep dying.
            TimeoutError: `load` has passed `load_timeout`.
            pickle.PicklingError: `load` cannot be sent to the replicas.
        """
        self._backend.acquire(warm=True, wait=True)
        return self

    def resize(self, replicas: int) -> None:
        """Change the number of replicas, and wait until any new ones have loaded the model.

        This is allowed in mid-epoch. A teacher that has not started only notes the number.

        Args:
            replicas: The new number of replicas.

        Raises:
            ArgumentError: `replicas` is no whole number from 1 up.
            ResourceError: The cluster has no room for the new replicas.
            TeacherError: The teacher's replicas are gone.
        """
        self._backend.resize(whole_number("replicas", replicas, 1))

    def close(self) -> None:
        """Stop the teacher's replicas and servers, and free the model.

        Loaders that are using the replicas get a `TeacherError`, as do the submitted calls that
        have no result yet. The teacher can be used again.
        """
        self._backend.close()

    def serve(self, name: str) -> Serving:
        """Offer the teacher to other jobs on this Ray cluster, which call `Teacher.connect`.

        This starts the replicas, and returns once they have loaded the model.

        Args:
            name: The name by which other jobs find the teacher.

        Returns:
            A `Serving`, which goes on until it or the teacher is closed, or this program ends.

        Raises:
            ArgumentError: `name` is empty or no `str`, or another teacher is served under it.
            ResourceError: Ray cannot start, or has no room for the replicas.
            TeacherError: The replicas keep dying.
            TimeoutError: `load` has passed `load_timeout`.
        """
        return serve_by_name(self._backend, _name(name))

    def listen(
        self,
        port: int,
        host: str = "127.0.0.1",
        *,
        text: str | Iterable[str] = (),
        max_request_bytes: int = MOST_REQUEST_BYTES,
    ) -> Serving:
        """Offer the teacher on a TCP port, to `Teacher.remote` and to Propeller's clients.

        This starts the replicas, and returns once they have loaded the model. A request holds an
        array for each input, in order, and the reply one for each output.

        Args:
            port: The port. With 0 a free one is picked, which the result's `address` tells.
            host: The address to listen on. There is no authentication, so anyone who can reach it
                can use the model.
            text: The inputs that are text, which clients send as rows of UTF-8 padded with zeros.
            max_request_bytes: The size above which a request is refused, by default 256 MiB.

        Returns:
            A `Serving`, which goes on until it or the teacher is closed, or this program ends.

        Raises:
            ArgumentError: An argument has the wrong type or value.
            SchemaError: `text` names a field that is not among the teacher's inputs.
            ResourceError: The port cannot be opened, or Ray cannot start or has no room for the
                replicas.
            TeacherError: The replicas keep dying.
            TimeoutError: `load` has passed `load_timeout`.
        """
        spec, texts = self._backend.spec, field_names("text", text) if text else ()
        require_fields(texts, spec.inputs or texts, "text=", f"inputs= of {spec}")
        port = whole_number("port", port, bits=16)
        most_bytes = whole_number("max_request_bytes", max_request_bytes, 1, bits=31)
        return serve_on_port(self._backend, host, port, texts, most_bytes)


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
        pass  # Some built-ins have no signature to check.


def _name(name: Any) -> str:
    if not isinstance(name, str) or not name:
        raise ArgumentTypeError(f"a teacher's name must be a str that is not empty, not {name!r}")
    return name


def _seconds(name: str, value: Any) -> float | None:
    return None if value is None else seconds(name, value)
