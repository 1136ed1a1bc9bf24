"""The command `raydata-feed teach`, which serves a model to Propeller's clients."""

import argparse
import importlib
import os
import signal
import sys
import threading
from functools import reduce
from typing import Any

import raydata_feed as rf
from raydata_feed.wire import MOST_REQUEST_BYTES

_SETTINGS = (
    "inputs",
    "outputs",
    "replicas",
    "num_gpus",
    "batch_size",
    "budget",
    "framework",
    "timeout",
)


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=teach)
    add = parser.add_argument
    add("model", metavar="MODULE:FUNCTION", help="a teacher's load function, or an rf.Teacher")
    add("--port", type=int, required=True, help="0 picks a free one")
    add("--host", default="127.0.0.1", help="0.0.0.0 lets in anyone who can reach this machine")
    add("--text", type=_names, default=(), metavar="A,B", help="the inputs that are text")
    add(
        "--max-request-bytes",
        type=int,
        default=MOST_REQUEST_BYTES,
        metavar="N",
        help="by default 256 MiB",
    )
    add = parser.add_argument_group("for a load function, as in rf.Teacher").add_argument
    add("--inputs", type=_names, metavar="A,B", help="the slots' names; by default slot0,slot1,...")
    add("--outputs", type=_names, metavar="A,B", help="the reply's slots; by default all, in order")
    add("--replicas", type=int, metavar="N")
    add("--num-gpus", type=float, metavar="N", help="for each replica")
    add("--batch-size", type=int, metavar="N")
    add("--budget", type=int, metavar="N")
    add("--framework", choices=("numpy", "torch"))
    add("--timeout", type=float, metavar="SECONDS")


def teach(args: argparse.Namespace) -> int:
    stopped = threading.Event()
    with _teacher(args) as teacher:
        try:
            serving = teacher.listen(
                args.port, args.host, text=args.text, max_request_bytes=args.max_request_bytes
            )
        except rf.FeedError:
            raise
        except Exception as error:
            raise rf.TeacherError(f"{args.model} failed to load: {error!r}") from error
        signal.signal(signal.SIGTERM, lambda *_: stopped.set())
        print(f"listening on {serving.address}", flush=True)
        stopped.wait()
    return 0


def _teacher(args: argparse.Namespace) -> rf.Teacher:
    found = _find(args.model)
    settings = {name: value for name in _SETTINGS if (value := getattr(args, name)) is not None}
    if not isinstance(found, rf.Teacher):
        return rf.Teacher(found, settings.pop("inputs", None), version=args.model, **settings)
    if settings:
        flag = "--" + next(iter(settings)).replace("_", "-")
        raise rf.ArgumentError(f"{args.model} is a teacher with its own settings, so drop {flag}")
    return found


def _find(target: str) -> Any:
    module, _, name = target.partition(":")
    if not module or not name:
        raise rf.ArgumentError(
            f"name the model as MODULE:FUNCTION, such as my_model:load, not {target}"
        )
    sys.path.insert(0, os.getcwd())
    try:
        imported = importlib.import_module(module.removesuffix(".py").replace("/", "."))
        return reduce(getattr, name.split("."), imported)
    except Exception as error:
        raise rf.ArgumentError(f"cannot import {target}: {error!r}") from error


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]
