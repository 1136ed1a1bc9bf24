"""What the two teachers share: their flags, and the numbers 0 to 999 as three kinds of reader."""

import argparse
from collections.abc import Callable

import numpy as np

from raydata_feed.compat import fluid, reader
from raydata_feed.compat.pantheon import Teacher

ROWS = 1000


def flag(text: str) -> bool:
    if text.lower() not in ("true", "t", "1", "false", "f", "0"):
        raise argparse.ArgumentTypeError(f"{text!r} is neither true nor false")
    return text.lower() in ("true", "t", "1")


def samples():
    return ([number] for number in range(ROWS))


def reader_config(kind: str, batch_size: int) -> dict:
    lists = reader.batch(samples, batch_size)
    readers = {
        "sample_generator": samples,
        "sample_list_generator": lists,
        "batch_generator": lambda: ([np.array(some, np.int64)] for some in lists()),
    }
    return {kind: readers[kind], "batch_size": batch_size, "drop_last": False}


def on_gpu(program: Callable) -> Callable:
    import torch

    return lambda inputs: program({n: torch.as_tensor(v, device="cuda") for n, v in inputs.items()})


def teach(name: str, program: Callable, schema: dict[str, str], use_fp16: bool = False) -> None:
    parser = argparse.ArgumentParser(description=f"{name} of the Pantheon demo")
    place = parser.add_mutually_exclusive_group(required=True)
    place.add_argument("--out_path", help="write a knowledge file")
    place.add_argument("--out_port", type=int, help="serve a student")
    parser.add_argument("--use_cuda", type=flag, nargs="?", const=True, default=False)
    parser.add_argument("--test_send_recv", type=flag, nargs="?", const=True, default=False)
    parser.add_argument(
        "--generator_type",
        choices=["sample_generator", "sample_list_generator", "batch_generator"],
        default="batch_generator",
    )
    parser.add_argument("--batch_size", type=int, default=32)
    parser.add_argument("--serving_times", type=int, default=1)
    args = parser.parse_args()

    with Teacher(out_path=args.out_path, out_port=args.out_port) as teacher:
        teacher.start()
        if args.test_send_recv and args.out_port is not None:
            teacher.send(f"greetings from {name}")
            teacher.send({"schema": set(schema), "first": np.arange(3)})
            print(f"{name} got {teacher.recv()!r}")
        teacher.start_knowledge_service(
            feed_list=[fluid.data("x", [None, 1], "int64")],
            schema=schema,
            program=on_gpu(program) if args.use_cuda else program,
            reader_config=reader_config(args.generator_type, args.batch_size),
            exe=None,
            use_fp16=use_fp16,
            times=args.serving_times,
        )
