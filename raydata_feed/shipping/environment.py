"""Which environment variables belong to one process, and must never reach another."""

import re

_OF_A_RANK = re.compile(
    r"((LOCAL|GROUP|ROLE|NODE|CROSS|GLOBAL)_)?(RANK|WORLD_SIZE)|(LOCAL|CROSS)_SIZE|ROLE_NAME"
    r"|MASTER_(ADDR|PORT)|SLURM_(PROCID|LOCALID|NODEID|GTIDS)"
    r"|(TORCHELASTIC|OMPI_COMM_WORLD|MV2_COMM_WORLD|PMIX?)_.*|MPI_LOCAL(RANKID|NRANKS)"
    r"|(HOROVOD|JSM_NAMESPACE)_(LOCAL_|CROSS_)?(RANK|SIZE)|PADDLE_TRAINER(_ID|S_NUM)"
)
_OF_DEVICES = re.compile(
    r".*_VISIBLE_(DEVICES|CORES|CHIPS|MODULES)|CUDA_DEVICE_ORDER|GPU_DEVICE_ORDINAL"
    r"|ONEAPI_DEVICE_SELECTOR|ZE_AFFINITY_MASK|TPU_.*|RBLN_DEVICES|FLAGS_selected_.*"
)
_OF_RAY = re.compile(r"RAY_.*|OMP_NUM_THREADS|PYTHONBREAKPOINT")


def is_of_a_rank(name: str) -> bool:
    """Return whether a launcher sets the variable to tell a process its rank in a job."""
    return bool(_OF_A_RANK.fullmatch(name))


def may_be_forwarded(name: str) -> bool:
    """Return whether the program's value of the variable may be sent to its actors."""
    return not any(kind.fullmatch(name) for kind in (_OF_A_RANK, _OF_DEVICES, _OF_RAY))
