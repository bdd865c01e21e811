"""A back end for `torch.distributed.checkpoint` that keeps snapshots in ptcd.

dcp.save(state, storage_writer=ptc.torch.Writer(job, step))
dcp.load(state, storage_reader=ptc.torch.Reader(job))
"""

from ptc.torch._reader import Reader
from ptc.torch._writer import Writer

__all__ = ["Reader", "Writer"]
