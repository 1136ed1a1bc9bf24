"""A cluster of several nodes on this machine, for a script that a test runs."""

import os
import sys
from contextlib import contextmanager

import ray
from ray.cluster_utils import Cluster

from raydata_feed.runtime.gateway.client import GatewaySession
from raydata_feed.runtime.ray_internals import no_usage_report
from raydata_feed.runtime.session import current


@contextmanager
def cluster_with_head(**head):
    """Its nodes are those of Ray without the `default` extra.

    A raylet gives up if its agent has not answered in 15 s. Without that extra the agent has less
    to import before it answers, which matters on a busy machine.
    """
    sys.modules["ray.dashboard.optional_deps"] = None
    cluster = Cluster()
    try:
        with no_usage_report():
            cluster.add_node(include_dashboard=False, **head)
        yield cluster
    finally:
        if isinstance(session := current(), GatewaySession):
            session.close()  # Once the head has gone, this would take seconds.
        ray.shutdown()
        cluster.shutdown()


def cluster_for_kills(**head):
    """It notices a dead node in 3 s instead of 15, and has no autoscaler and no log monitor."""
    os.environ |= {"RAY_health_check_period_ms": "500", "RAY_health_check_initial_delay_ms": "0"}
    return cluster_with_head(no_monitor=True, include_log_monitor=False, **head)
