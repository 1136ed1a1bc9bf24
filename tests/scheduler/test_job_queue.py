"""Which job a free worker gets, which results are shared, and what follows each outcome."""

import pytest

import raydata_feed as rf
from raydata_feed.scheduler.job_queue import MOST_DEATHS, JobQueue
from raydata_feed.scheduler.jobs import Job
from raydata_feed.scheduler.stats import SchedulerStats
from raydata_feed.worker.context import ProbeResult
from raydata_feed.worker.tasks import Transform
from raydata_feed.worker.worker import RemoteCall, Summary
from tests.scheduler.fakes import FakeClock, FakePool


class Setup:
    def __init__(self, readers=1, ranks=1, budget=2**20):
        self.readers, self.teacher, self.clock = FakePool(readers), FakePool(1), FakeClock()
        self.stats = SchedulerStats(is_remote=True)
        pools = self.readers, {"teacher": self.teacher}
        self.queue = JobQueue(pools, self.stats, ranks, budget, self.clock)
        self.first, self.second = self.queue.new_consumer(), self.queue.new_consumer()

    def post(self, task="task", priority=(0,), key=None, consumer=0, keep=False, **options):
        return self.queue.post(Job(task, 0, priority, **options), consumer, key, keep)

    def end(self, job, outcome=None, pool=None):
        self.queue.dispatch()
        (pool or self.readers).end(job, outcome or Summary())
        self.queue.collect()

    def report(self):
        return self.stats.report(None, 1, 1, 0)


def test_the_earliest_job_runs_first_whenever_it_was_posted():
    s = Setup()
    jobs = {
        name: s.post(name, priority)
        for name, priority in [("c", (1,)), ("b", (0, 5)), ("a", (0, 2))]
    }
    for name in "abc":
        s.end(jobs[name])
    assert s.readers.started == ["a", "b", "c"]


def test_a_result_is_shared_only_while_someone_holds_it():
    s = Setup()
    job = s.post(key="rows")
    s.end(job)
    assert s.post(key="rows", consumer=s.second) is job
    del job
    assert not s.post(key="rows").done


def test_a_kept_result_outlives_its_holders_until_it_is_forgotten():
    s = Setup()
    s.end(s.post(key="rows", keep=True))
    s.queue.forget_all_but_kept()
    assert s.post(key="rows", keep=True).done
    assert s.report().counts == {"uncached_blocks": 1, "cached_blocks": 1}
    s.queue.forget(lambda job: True)
    assert not s.post(key="rows").done


def test_a_job_may_lose_its_last_holder_while_jobs_are_being_forgotten():
    s = Setup()
    held = [s.post(key=key) for key in "ab"]
    for job in held:
        s.end(job)
    del job
    s.queue.forget(lambda job: held.clear() or True)
    assert s.queue.find("a") is None and s.queue.find("b") is None


def test_a_failed_job_is_not_shared():
    s, error = Setup(), ValueError()
    s.end(failed := s.post(key="rows"), error)
    assert (failed.done, failed.error) == (True, error)
    assert s.post(key="rows") is not failed


def test_a_waiting_job_is_dropped_when_its_last_consumer_leaves():
    s = Setup(readers=2)
    s.post("own"), s.post("common", key="rows"), s.post("common", key="rows", consumer=s.second)
    s.queue.withdraw(s.first)
    s.queue.dispatch()
    assert s.readers.started == ["common"]


def test_a_finished_job_makes_the_root_of_its_consumer_runnable():
    s = Setup()
    s.end(s.post(consumer=s.queue.new_consumer(s.queue.new_consumer(s.second))))
    assert s.queue.runnable == {s.second}


def test_jobs_with_one_affinity_wait_for_their_worker_and_hold_up_no_other():
    s = Setup(readers=2)
    first, second = s.post("a", (0,), affinity="shard"), s.post("b", (1,), affinity="shard")
    other = s.post("c", (2,))
    s.queue.dispatch()
    worker = s.readers.running[first]
    s.end(other)
    s.end(first)
    s.queue.dispatch()
    assert s.readers.started == ["a", "c", "b"]
    assert s.readers.running == {second: worker}


def test_a_job_whose_worker_died_runs_again_on_another():
    s = Setup()
    job = s.post(affinity="shard")
    s.queue.dispatch()
    s.readers.kill(job)
    s.queue.collect()
    assert not job.done
    s.end(job, Summary(rows=3))
    assert (job.summary.rows, job.error, s.report().counts) == (3, None, {"reader_deaths": 1})


def test_a_task_that_kills_every_worker_is_an_error_that_names_it():
    s = Setup()
    job = s.post("reading chunk 7")
    while not job.done:
        s.queue.dispatch()
        s.readers.kill(job)
        s.queue.collect()
    assert len(s.readers.started) == MOST_DEATHS
    assert isinstance(job.error, rf.ReaderError)
    assert "while reading chunk 7" in str(job.error) and "It was killed." in str(job.error)


def with_a_remote_call(s):
    job = s.post(Transform(0, None, None, 1))
    s.end(job, Summary(remote_calls=(RemoteCall("teacher", 2, "bert"),)))
    s.queue.dispatch()
    (call,) = s.teacher.running
    return job, call


def test_no_reader_waits_for_a_remote_call():
    s = Setup()
    job, call = with_a_remote_call(s)
    s.end(s.post("later", (9,)))
    assert not job.done
    s.end(call, Summary(seconds=4.0, replicas=3), s.teacher)
    s.queue.dispatch()
    assert s.readers.started[-1].has_responses and job.inputs[-1] is call
    s.end(job)
    assert (job.done, job.summary.remote_seconds) == (True, 4.0)
    assert s.report().teachers == {"bert": (4.0, 3)}


def test_a_failed_remote_call_fails_its_job_without_a_second_run():
    s, error = Setup(), rf.TeacherError("no")
    job, call = with_a_remote_call(s)
    s.end(call, error, s.teacher)
    s.queue.dispatch()
    assert job.error is error and len(s.readers.started) == 1


def test_a_result_waits_for_a_lagging_rank_and_no_longer():
    s = Setup(ranks=2)
    s.end(s.post(key="rows"), Summary(nbytes=5000))
    assert s.queue.shared_results.nbytes == 5000
    assert s.post(key="rows", consumer=s.second).done
    assert s.queue.shared_results.nbytes == 0
    assert s.queue.find("rows") is None


def test_results_for_lagging_ranks_stay_within_the_budget_and_the_oldest_go():
    s = Setup(ranks=2, budget=10_000)
    for key in range(5):
        s.end(s.post(key=key), Summary(nbytes=4000))
    assert [key for key in range(5) if s.queue.find(key)] == [3, 4]


def test_time_counts_once_however_many_jobs_run_and_the_rest_of_a_call_is_transfer():
    s = Setup(readers=2)
    first, second = s.post(), s.post()
    s.clock.now = 10.0
    s.queue.dispatch()
    s.clock.now = 13.0
    s.end(first, Summary(seconds=2.0))
    s.clock.now = 14.0
    s.end(second, Summary(seconds=3.5))
    assert s.report().active_seconds == 4.0
    assert s.report().seconds == {"transfer": pytest.approx(1.5)}


def test_the_probes_time_is_start_up_and_skipped_rows_count_for_the_jobs_epoch():
    s = Setup()
    probe = s.post()
    s.queue.dispatch()
    s.clock.now = 60.0
    s.end(probe, Summary(probe=ProbeResult(), warning="mind"))
    s.end(s.queue.post(Job("task", 7, (0, 0)), s.first), Summary(skipped=2, warning="mind"))
    report = s.report()
    assert (report.active_seconds, report.skipped, report.warnings) == (0.0, {7: 2}, ("mind",))
