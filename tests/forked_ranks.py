"""`python -m tests.forked_ranks RANKS SCRIPT ...` is a torchrun whose ranks import torch once."""

import multiprocessing
import os
import runpy
import socket
import sys

import torch.distributed.device_mesh  # noqa: F401

import raydata_feed  # noqa: F401


def run_rank(rank, ranks, port):
    own = {"RANK": rank, "WORLD_SIZE": ranks, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in own.items()})
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    ranks, sys.argv = int(sys.argv[1]), sys.argv[2:]
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    fork = multiprocessing.get_context("fork").Process
    processes = [fork(target=run_rank, args=(r, ranks, port), daemon=True) for r in range(ranks)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(120)
        if process.exitcode != 0:
            sys.exit(1)
