"""A scheduler in miniature: replays a schedule of allocations over some jobs.

Usage: replay.py ENDPOINT SCHEDULE.json
It uses only the stubs that protoc generates from proto/ptc/v1/scheduler.proto.
"""

import json
import sys
import time
import uuid
from pathlib import Path

import grpc

from ptc.v1 import scheduler_pb2 as pb
from ptc.v1.scheduler_pb2_grpc import SchedulerStub


def rescale(stub: SchedulerStub, job: str, devices: str) -> None:
    request = pb.RescaleRequest(job=job, devices=devices, dry_run=True)
    predicted = stub.Rescale(request).predicted_pause_seconds

    # With these two, the request can be repeated safely, and fails if someone else came first.
    request.request_id = str(uuid.uuid4())
    request.expected_generation = stub.GetJob(pb.JobRequest(job=job)).generation
    request.dry_run = False
    started = stub.Rescale(request)
    *_, done = stub.WatchOperation(pb.OperationRequest(id=started.id, until_released=True))
    if done.state != pb.Operation.SUCCEEDED:
        sys.exit(f"{job} stays where it is: {done.error}")
    free = [release.node for release in done.releases if release.free]
    print(
        f"{job}: {done.mesh} on {done.devices} from step {done.step}; moved {done.moved_bytes} "
        f"bytes, predicted a pause of {predicted:.2f} s, and needs no more: {free}"
    )


def main() -> None:
    endpoint, schedule = sys.argv[1:]
    stub = SchedulerStub(grpc.insecure_channel(endpoint, [("grpc.enable_http_proxy", 0)]))
    start = time.monotonic()
    for change in json.loads(Path(schedule).read_text()):
        time.sleep(max(0, start + change["at_seconds"] - time.monotonic()))
        # In the listed order, so that one job gives up devices before another takes them.
        for job, devices in change["devices"].items():
            rescale(stub, job, devices)


if __name__ == "__main__":
    main()
