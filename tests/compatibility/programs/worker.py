"""A worker without PyTorch, for the first release's package or any later. `worker.cc` is its twin.

It holds a share of twelve counters; each step adds `i` to counter `i`. It prints where it starts,
and its first samples. The first generation goes on until a rescale, and the next takes three steps.
"""

import sys
import time

import numpy as np

import ptc

COUNTERS = 12

with ptc.attach() as job:
    size = COUNTERS // job.data_size
    numbers = np.arange(size) + size * job.data_rank
    counters = np.zeros(size, np.int64)
    state = {"counters": ptc.Shard(counters, [COUNTERS], [numbers[0]])}
    start, _ = job.load(into=state)
    step = start or 0

    part = min(job.data_dir("lines").glob("*.txt"))
    samples = part.read_text().split()[: COUNTERS // job.data_size]
    words = ["start", step, "rank", job.rank, "counters", *counters, "samples", *samples]
    sys.stdout.write(" ".join(map(str, words)) + "\n")
    sys.stdout.flush()

    while start is None or step < start + 3:
        time.sleep(0.01)
        step += 1
        counters += numbers
        stop = job.should_stop(step)
        job.save(step, state)
        if stop and job.leave():
            sys.exit()
    job.wait(step)
