"""A watch outlasts a scheduler's pings, and ends when its daemon freezes."""

import signal

import grpc
import pytest

from ptc.v1 import scheduler_pb2 as pb
from ptc.v1 import scheduler_pb2_grpc
from ptc.v1.channel import connect
from tests.cluster.harness import Cluster


@pytest.fixture
def cluster():
    with Cluster(flags=["--insecure"]) as cluster:
        cluster.create_job("job", "dp=1", "n0:0")
        yield cluster


def endpoints(cluster):
    return [cluster.endpoint(), cluster.ctl("node", "list")["nodes"][0]["address"]]


def watch(channel, seconds):
    stub = scheduler_pb2_grpc.SchedulerStub(channel)
    states = stub.WatchJob(pb.JobRequest(job="job"), timeout=seconds)
    assert next(states).name == "job"
    return states


def end_of(states):
    with pytest.raises(grpc.RpcError) as error:
        list(states)
    return error.value.code()


def test_a_scheduler_that_pings_is_not_dropped(cluster):
    options = [("grpc.keepalive_time_ms", 1000), ("grpc.http2.max_pings_without_data", 0)]
    # gRPC's default ends a connection at its third early ping.
    watches = [watch(grpc.insecure_channel(e, options), 6) for e in endpoints(cluster)]
    assert list(map(end_of, watches)) == [grpc.StatusCode.DEADLINE_EXCEEDED] * 2


@pytest.mark.stress
def test_a_watch_on_a_frozen_daemon_fails(cluster):
    watches = [watch(connect(endpoint), 120) for endpoint in endpoints(cluster)]
    cluster.daemons["n0"].send_signal(signal.SIGSTOP)
    assert list(map(end_of, watches)) == [grpc.StatusCode.UNAVAILABLE] * 2


@pytest.mark.stress
def test_a_quiet_watch_outlasts_the_pings_of_both_ends(cluster):
    watches = [watch(connect(endpoint), 100) for endpoint in endpoints(cluster)]
    assert list(map(end_of, watches)) == [grpc.StatusCode.DEADLINE_EXCEEDED] * 2
