"""The results that one rank of a service has asked for, which are kept until the others have."""

from collections.abc import Iterator

from raydata_feed.scheduler.jobs import Job

_LEAST_BYTES = 2**16
"""A job counts for this much however small its block, since the job itself takes memory."""


class SharedResultCache:
    """Past `budget` bytes the oldest results go, and are made anew for a rank that wants them."""

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._jobs: dict[Job, int] = {}
        self.nbytes = 0

    def __iter__(self) -> Iterator[Job]:
        return iter(list(self._jobs))

    def add(self, job: Job) -> None:
        self._jobs[job] = 0
        self.update_size(job)

    def update_size(self, job: Job) -> None:
        """Count the job's bytes again, as is due once it is done and has a block."""
        if job in self._jobs:
            nbytes = max(job.nbytes if job.done else 0, min(_LEAST_BYTES, self._budget // 256))
            self.nbytes += nbytes - self._jobs[job]
            self._jobs[job] = nbytes
            while self.nbytes > self._budget:
                self.remove(next(iter(self._jobs)))

    def remove(self, job: Job) -> None:
        self.nbytes -= self._jobs.pop(job, 0)
