"""The adapters of `raydata_feed.compat`, each beside a yardstick in the same run."""

import argparse
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import workloads

import raydata_feed as rf
from raydata_feed import recordio
from raydata_feed.compat import fluid, pgl, reader
from raydata_feed.compat.pantheon import Student, Teacher
from raydata_feed.compat.provider import CacheType, integer_value, provider
from raydata_feed.compat.recordio_writer import convert_reader_to_recordio_files

Times = dict[str, float]


def seconds_of(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def drained(batches: Iterable) -> float:
    return seconds_of(lambda: sum(1 for _ in batches))


def cached_provider(readers: int) -> Times:
    @provider([integer_value(10)], min_pool_size=1000, cache=CacheType.CACHE_PASS_IN_MEM)
    def process(settings, filename):
        for number in range(2**20):
            yield number % 10

    with process.feed(["dummy"], 100).loader(readers) as loader:
        first, *later = (drained(loader) for _ in range(10))
    return {"first pass": first, "a later pass": statistics.median(later)}


def writer() -> Times:
    pixels = (np.random.default_rng(0).integers(16, size=(64, 784)) / 16).astype("float32")
    batches = reader.batch(lambda: ((pixels[n % 64], n % 10) for n in range(128_000)), 128)
    variables = [fluid.data("image", [-1, 784]), fluid.data("label", [-1, 1], "int64")]
    feeder = fluid.DataFeeder(variables, fluid.CPUPlace())

    def serially(folder: str) -> None:
        for number, some in enumerate(reader.batch(batches, 50)()):
            with recordio.Writer(Path(folder, str(number))) as file:
                for fed in map(feeder.feed, some):
                    file.write(recordio.encode_tensors((t.values, None) for t in fed.values()))

    def ours(folder: str) -> None:
        convert_reader_to_recordio_files(Path(folder, "part"), 50, batches, feeder)

    with tempfile.TemporaryDirectory() as one, tempfile.TemporaryDirectory() as other:
        serial = seconds_of(lambda: serially(one))
        return {"on one thread": serial, "the adapter": seconds_of(lambda: ours(other))}


def graph_loader() -> Times:
    import torch
    from torch_geometric.data import Data
    from torch_geometric.loader import DataLoader

    graphs, labels = workloads.graphs()
    examples = [
        (pgl.Graph(g.num_nodes, g.edges, g.node_feat), int(y))
        for g, y in zip(graphs, labels, strict=True)
    ]
    data = [
        Data(torch.tensor(g.node_feat["x"]), torch.tensor(g.edges.T), y=torch.tensor([y]))
        for g, y in examples
    ]
    return {
        "PyG's DataLoader": drained(DataLoader(data, 128, shuffle=True)),
        "GraphDataloader": drained(pgl.GraphDataloader(examples, 128)),
    }


def pantheon() -> Times:
    rows = np.random.default_rng(0).normal(size=(32, 128)).astype("float32")

    def model(inputs: dict) -> dict:
        time.sleep(0.005)
        return {"logits": inputs["x"][:, :10]}

    def teach() -> None:
        with teacher:
            teacher.start()
            config = {"batch_generator": lambda: [[rows]] * 500}
            teacher.start_knowledge_service(["x"], {"logits": "logits"}, model, config)

    teacher = Teacher(out_port=0)
    threading.Thread(target=teach).start()
    with Student() as student:
        student.register_teacher(in_address=teacher.address)
        student.start()
        online = drained(student.get_knowledge_generator(32)())
    return {
        "through a port": online,
        "the bare model": drained(model({"x": rows}) for _ in range(500)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    runs = parser.parse_args().runs
    cases = {
        "Pantheon, 500 batches of a 5 ms model": pantheon,
        "A cached provider of 1,048,576 samples, in process": lambda: cached_provider(0),
        "400 MB of images to 20 files": writer,
        "An epoch of the graphs workload": graph_loader,
        "The provider on 2 readers": lambda: cached_provider(2),
    }
    for title, case in cases.items():
        if "readers" in title:  # Ray's own start is no part of a pass.
            list(rf.from_arrays({"n": [0]}).batch(1).loader(1))
        each = [case() for _ in range(runs)]
        times = {name: statistics.median(one[name] for one in each) for name in each[0]}
        shown, (first, second) = (
            ", ".join(f"{n} {s:.2f} s" for n, s in times.items()),
            times.values(),
        )
        print(f"- {title}: {shown}; ratio {first / second:.2f}", flush=True)


if __name__ == "__main__":
    main()
