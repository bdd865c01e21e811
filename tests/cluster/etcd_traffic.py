"""What a test's etcd has been asked, by its own metrics."""

import http.client
import re
import time
from typing import NamedTuple

from tests.cluster.harness import wait_until


class Traffic(NamedTuple):
    reads: float
    writes: float
    # Responses on watches.
    events: float
    sent_bytes: float

    def __sub__(self, other):
        return Traffic(*(a - b for a, b in zip(self, other, strict=True)))


def read_traffic(etcd):
    connection = http.client.HTTPConnection("127.0.0.1", etcd.port, timeout=30)
    try:
        connection.request("GET", "/metrics")
        text = connection.getresponse().read().decode()
    finally:
        connection.close()

    def value(metric, method=None):
        labels = rf'\{{grpc_method="{method}"[^}}]*\}}' if method else ""
        return float(re.search(rf"^{metric}{labels} (\S+)$", text, re.MULTILINE)[1])

    return Traffic(
        value("grpc_server_started_total", "Range"),
        value("grpc_server_started_total", "Txn"),
        value("grpc_server_msg_sent_total", "Watch"),
        value("etcd_network_client_grpc_sent_bytes_total"),
    )


def await_quiet(etcd, seconds=1):
    """Returns the traffic once there has been no read, write or event for that long."""

    def quiet():
        before = read_traffic(etcd)
        time.sleep(seconds)
        after = read_traffic(etcd)
        return after if after[:3] == before[:3] else None

    return wait_until(quiet, "etcd to fall quiet", timeout=60)
