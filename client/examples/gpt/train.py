"""Trains a small GPT on the job's dataset "text", on whatever devices the job has now.

Start one process for each rank, with torchrun's environment, PTC_JOB and PTC_ENDPOINT.
The lines that make it elastic are marked "Elastic".
"""

# PyTorch does not declare dcp.save and dcp.load as exports.
# mypy: disable-error-code="attr-defined"

import argparse
from pathlib import Path

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from batches import read_batches
from model import CONTEXT
from report import Report
from trainer import Trainer

import ptc
import ptc.torch


def train(job: ptc.Job, steps: int, save_every: int, report: Report) -> None:
    trainer = Trainer(job.mesh)  # Elastic: the mesh is this generation's.
    state = {"trainer": trainer}

    reader = ptc.torch.Reader(job)  # Elastic: carry on from the snapshot, however it was cut.
    if reader.step is not None:
        dcp.load(state, storage_reader=reader)
        report.state("loaded", reader.step, trainer)
    start = reader.step or 0

    folder = job.data_dir("text")  # Elastic: this rank's share of the remaining samples.
    batches = read_batches(folder, job.data_rank, job.data_size, CONTEXT)
    for step, batch in zip(range(start + 1, steps + 1), batches, strict=False):
        report.loss(step, trainer.train(batch))

        stop = job.should_stop(step)  # Elastic: for a rescale, all ranks save one step and leave.
        if stop or step % save_every == 0 or step == steps:
            dcp.save(state, storage_writer=ptc.torch.Writer(job, step))
        if stop and job.leave():
            report.state("left", step, trainer)
            return


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000, help="end after this step")
    parser.add_argument("--save-every", type=int, default=5, help="steps between snapshots")
    parser.add_argument("--report", type=Path, help="a folder for losses and digests of the state")
    options = parser.parse_args()
    if options.save_every < 1:
        parser.error("--save-every must be at least 1")

    with ptc.attach() as job:  # Elastic: join the job.
        dist.init_process_group("gloo")
        train(job, options.steps, options.save_every, Report(options.report))
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
