"""`InferenceServer`: a teacher to which each whole request is one row."""

import os
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, Self

import numpy as np

import raydata_feed as rf
from raydata_feed.errors import ArgumentTypeError
from raydata_feed.formats.slots import decode_slots, encode_slots
from raydata_feed.primitives.arguments import whole_number
from raydata_feed.wire import MOST_REQUEST_BYTES
from raydata_feed.wire.server import Server


class InferenceServer:
    """Serves `model(*arrays)`, which returns an array or a list of them, from Ray actors.

    Args:
        model_dir: A function that loads the model and returns it; or the argument of `load`.
        n_devices: How many actors load it.
        num_gpus: What each holds: by default 1 if `CUDA_VISIBLE_DEVICES` names a GPU, else none.
        timeout: Seconds for one request, by default 600.
    """

    address: str | None = None
    """Where it listens, once it has started."""

    def __init__(
        self,
        model_dir: Any,
        n_devices: int = 1,
        *,
        load: Callable[[Any], Callable[..., Any]] | None = None,
        num_gpus: float | None = None,
        timeout: float | None = None,
    ) -> None:
        if load is None and not callable(model_dir):
            raise ArgumentTypeError(
                f"nothing here can load {model_dir!r}; pass load=, a function from that folder to "
                "the model, which is a function of the input arrays"
            )
        if num_gpus is None:
            num_gpus = int(os.environ.get("CUDA_VISIBLE_DEVICES", "") not in ("", "-1"))
        self._teacher = rf.Teacher(
            partial(_Model, model_dir if load is None else partial(load, model_dir)),
            "request",
            version=0,
            replicas=whole_number("n_devices", n_devices, 1),
            num_gpus=num_gpus,
            batch_size=1,
            timeout=timeout,
            name=getattr(model_dir, "__name__", str(model_dir)),
        )
        self._running, self._closed = ExitStack(), threading.Event()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def listen(self, port: int | str, host: str = "127.0.0.1") -> None:
        """`start`, and wait for Ctrl-C, or for another thread to `close` it."""
        with self.start(port, host):
            try:
                self._closed.wait()
            except KeyboardInterrupt:
                return

    def start(self, port: int | str, host: str = "127.0.0.1") -> Self:
        """Returns once the model has loaded. Port 0 picks a free one.

        Anyone who can reach `host` can use the model; there is no authentication.
        """
        if self.address is not None:
            raise rf.ArgumentError(f"the server listens already, at {self.address}")
        port = whole_number("port", int(port) if isinstance(port, str) else port, bits=16)
        with ExitStack() as stack:
            stack.enter_context(self._teacher).start()
            server = Server(host, port, self._answer, MOST_REQUEST_BYTES)
            stack.callback(server.close)
            self._closed.clear()
            self.address, self._running = server.address, stack.pop_all()
        return self

    def close(self) -> None:
        self._running.close()
        self.address = None
        self._closed.set()

    def _answer(self, arrays: list[Any]) -> list[Any]:
        return decode_slots(self._teacher({"request": [encode_slots(arrays)]})["reply"][0])


class _Model:
    """Slots may have any shapes, and need not share a first axis as the fields of a batch do."""

    def __init__(self, load: Callable[[], Callable[..., Any]]) -> None:
        self._model = load()
        if not callable(self._model):
            raise ArgumentTypeError(
                f"the loader must return a function of the arrays, not {repr(self._model)[:60]}"
            )

    def __call__(self, batch: rf.Batch) -> dict[str, list[bytes]]:
        made = self._model(*(array.copy() for array in decode_slots(batch["request"][0])))
        outputs = made if isinstance(made, list | tuple) else [made]
        on_host = (one.detach().cpu() if hasattr(one, "detach") else one for one in outputs)
        return {"reply": [encode_slots(list(map(np.asarray, on_host)))]}
