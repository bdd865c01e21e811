"""Keeps `Training` and an adapter from attaching to one job, which would count as a restart."""

import os
import weakref

from ptc._errors import Error
from ptc._job import DEFAULT_TIMEOUT_SECONDS, Job, attach

_owners: weakref.WeakKeyDictionary[Job, str] = weakref.WeakKeyDictionary()


def attach_as(owner: str, *, early: bool = False, timeout: float = DEFAULT_TIMEOUT_SECONDS) -> Job:
    """Attaches to the job of PTC_JOB, unless another kind of owner in this process has."""
    for job, other in _owners.items():
        if other != owner and job.name == os.environ.get("PTC_JOB") and job._connection.open:
            raise Error(
                f"{other} keeps the state of job {job.name!r} already, and {owner} would too. "
                "Use only one of them"
            )
    job = attach(early=early, timeout=timeout)
    _owners[job] = owner
    return job
