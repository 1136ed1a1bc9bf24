"""Ranks that hold parts of one model get the same batch, and only the copies of it divide the rows.

    torchrun --nproc-per-node 4 examples/trainers/model_parallel.py --tensor 2
    torchrun --nproc-per-node 4 examples/trainers/model_parallel.py --pipeline 2

It prints the rows that each rank would give to its part of the model.
"""

import argparse
import json

from torch import distributed
from torch.distributed.device_mesh import init_device_mesh

import raydata_feed as rf


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--pipeline", type=int, default=1, help="the stages of the pipeline")
    parser.add_argument("--tensor", type=int, default=1, help="the ranks that divide each layer")
    parser.add_argument("--readers", type=int, default=2)
    args = parser.parse_args()

    distributed.init_process_group("gloo")
    copies = distributed.get_world_size() // (args.pipeline * args.tensor)
    shape = args.pipeline, copies, args.tensor
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("pp", "dp", "tp"))

    feed = rf.from_arrays({"x": range(20)}).shuffle(seed=0).batch(8)
    with feed.loader(args.readers, group=mesh.get_group("dp"), shared=args.readers > 0) as loader:
        own = [batch["x"][batch.valid].tolist() for batch in loader]

    reports = [None] * distributed.get_world_size()
    distributed.all_gather_object(reports, {"pp, dp, tp": mesh.get_coordinate(), "rows": own})
    if distributed.get_rank() == 0:
        print(*map(json.dumps, reports), sep="\n")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
