"""A pool and a clock that a test moves by hand, so that a scheduler needs no Ray or thread."""

import itertools

from raydata_feed.plan.batches import Share
from raydata_feed.plan.position import Position
from raydata_feed.scheduler.jobs import WorkerDeath
from raydata_feed.scheduler.prefetch import EpochEnd
from raydata_feed.scheduler.scheduler import Scheduler
from raydata_feed.worker.compiler import compile_recipe
from raydata_feed.worker.worker import Worker


class FakeClock:
    now = 0.0

    def __call__(self):
        return self.now


class FakePool:
    """A job stays in `running` until the test ends it. With a `program`, it can really be run."""

    is_remote = True
    block_bytes = 2**20
    warning = ""
    is_closed = False

    def __init__(self, size=2, program=None):
        self.size, self.depth, self._program = size, 2 * size + 2, program
        self.running, self.started, self._finished = {}, [], []
        self._numbers, self._workers = itertools.count(), {}
        for _ in range(size):
            self._start_worker()

    def _start_worker(self):
        self._workers[next(self._numbers)] = Worker(self._program)

    def idle(self):
        return [number for number in self._workers if number not in self.running.values()]

    def has(self, worker):
        return worker in self._workers

    def memory(self, loaders):
        return None

    def submit(self, worker, job):
        assert worker in self.idle()
        assert all(given.done for given in job.inputs), "a worker would have to wait for another"
        self.running[job] = worker
        self.started.append(job.task)

    def end(self, job, outcome):
        del self.running[job]
        self._finished.append((job, outcome))

    def run(self, job):
        worker = self._workers[self.running[job]]
        try:
            job.handle, outcome = worker.run(job.task, [i.handle for i in job.inputs], job.path)
        except Exception as error:
            outcome = error
        self.end(job, outcome)

    def kill(self, job):
        """Replace the job's worker by one that remembers nothing."""
        del self._workers[self.running[job]]
        self._start_worker()
        self.end(job, WorkerDeath("It was killed."))

    def finished(self):
        finished, self._finished = self._finished, []
        return finished

    def close(self):
        self.is_closed = True


class Bench:
    """A scheduler of a feed on a fake pool. With an `rng`, jobs end in any order or are killed."""

    def __init__(self, feed, readers=2, rng=None, kills=0.0, **options):
        program = compile_recipe(feed._recipe)
        self.pool, self.clock = FakePool(readers, program), FakeClock()
        self.scheduler = Scheduler(program, (self.pool, {}), clock=self.clock, **options)
        self._rng, self._kills = rng, kills

    def open(self, start=None, rank=0, world_size=1, **options):
        return self.scheduler.open(start or Position(), Share(rank, world_size), **options)

    def tick(self):
        """Let the scheduler act, end one job, and tell whether there was one."""
        self.scheduler.collect()
        self.scheduler.dispatch()
        if not (jobs := list(self.pool.running)):
            return False
        job = jobs[self._rng.integers(len(jobs)) if self._rng else 0]
        is_killed = self._rng and job.deaths < 2 and self._rng.random() < self._kills
        (self.pool.kill if is_killed else self.pool.run)(job)
        self.scheduler.collect()
        return True

    def settle(self):
        """Run jobs until the scheduler starts no more."""
        while self.tick():
            pass

    def next(self, cursor):
        for _ in range(100_000):
            if (item := self.scheduler.poll(cursor)) is not None:
                return item
            self.tick()
        raise AssertionError("the scheduler makes no progress")

    def steps(self, cursor):
        """Yield the valid row ids of each step up to the epoch's end, and the position after it."""
        while not isinstance(ready := self.next(cursor), EpochEnd):
            for part, position in zip(ready.batches.slices(), ready.positions(), strict=True):
                ids = ready.handle.ids[part.start : part.stop]
                yield ids[ids >= 0].tolist(), position

    def ids(self, cursor):
        return [ids for ids, _ in self.steps(cursor)]

    def count(self, kind):
        return sum(isinstance(task, kind) for task in self.pool.started)
