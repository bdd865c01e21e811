"""A rank's share of each global batch, for a DataLoader."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch.utils import data

from ptc import _order
from ptc._errors import Error
from ptc._job import DEFAULT_TIMEOUT_SECONDS, Job
from ptc._parts import Parts
from ptc.torch._training import Training

T = TypeVar("T")


def _job_and_step(owner: Training | Job) -> tuple[Job, Callable[[], int]]:
    """A `Job` counts no steps, so its loop is taken to be where a load would put it."""
    if isinstance(owner, Training):
        owner._session.require_restore()
        return owner.job, lambda: owner.step
    if not isinstance(owner, Job) or owner.rank is None:
        raise Error(f"only a Training or a rank's Job has a share of the data, not {owner!r}")
    start = owner._describe(None, DEFAULT_TIMEOUT_SECONDS).step
    return owner, lambda: start


class _Batches(data.Sampler[list[int]]):
    """A batch sampler that begins, each time it is iterated, at the loop's step."""

    def __init__(
        self,
        job: Job,
        schedule: _order.Schedule,
        step: Callable[[], int],
        share: Callable[[int], list[int]],
    ) -> None:
        self._data_rank = job.data_rank
        self._schedule = schedule
        self._step = step
        self._share = share

    def global_batch(self, step: int) -> int:
        """How many samples all ranks take together once `step` batches have been consumed."""
        return self._schedule.batch(step)

    def loader(self, dataset: data.Dataset[T], **options: Any) -> data.DataLoader[T]:
        """A DataLoader of these batches, with any other options of its own.

        By default a DataLoader draws its workers' seed from the global generator, which a resumed
        run would then do once more than an unbroken one. This one has a generator of its own.
        """
        seed = hash((self._step(), self._data_rank)) % (1 << 63)
        options.setdefault("generator", torch.Generator().manual_seed(seed))
        return data.DataLoader(dataset, batch_sampler=self, **options)

    def __len__(self) -> int:
        return max(self._schedule.end_step - max(self._step(), self._schedule.first_step), 0)

    def __iter__(self) -> Iterator[list[int]]:
        step, first = self._step(), self._schedule.first_step
        if step < first:
            raise Error(f"the dataset begins at step {first}, and the job is only at step {step}")
        return map(self._share, range(step, self._schedule.end_step))


class Sampler(_Batches):
    """A `batch_sampler` for your own map-style dataset: each step's sample numbers for this rank.

    The order is the mount's, but needs none. `dataset` is the name of one that the job has, or else
    the number of samples. A number takes the options of `ptcctl dataset add`, which must be the
    same in every generation.
    """

    def __init__(
        self,
        owner: Training | Job,
        dataset: str | int,
        *,
        global_batch: int | None = None,
        epochs: int | None = None,
        seed: int | None = None,
        shuffle: bool | None = None,
        shuffle_block: int | None = None,
        first_step: int | None = None,
        global_batch_at: Mapping[int, int] | None = None,
    ) -> None:
        job, step = _job_and_step(owner)
        options: dict[str, Any] = {
            "global_batch": global_batch,
            "epochs": epochs,
            "seed": seed,
            "shuffle": shuffle,
            "shuffle_block": shuffle_block,
            "first_step": first_step,
            "global_batch_at": global_batch_at,
        }
        given = {name: value for name, value in options.items() if value is not None}
        if not isinstance(dataset, str):
            order = _order.Order(dataset, **{"global_batch": None, **given})
        elif given:
            raise Error(
                f"dataset {dataset!r} has its options from the job; drop {', '.join(given)}"
            )
        else:
            order = _registered_order(job, dataset)
        schedule = order.schedule
        if (
            step() < schedule.end_step
            and (least := schedule.smallest_batch(step())) < job.data_size
        ):
            raise Error(f"a global batch of {least} is too small for {job.data_size} data ranks")

        def share(step: int) -> list[int]:
            batch = schedule.positions(step)
            return order.samples_at(_order.share_of(batch, job.data_rank, job.data_size))

        super().__init__(job, schedule, step, share)


def _registered_order(job: Job, name: str) -> _order.Order:
    dataset = job._dataset(name)
    if dataset.order_version > _order.VERSION:
        raise Error(f"the order of {name!r} has version {dataset.order_version}; upgrade ptc")
    return _order.Order(
        dataset.samples,
        dataset.global_batch,
        epochs=dataset.epochs,
        seed=dataset.seed,
        shuffle=not dataset.no_shuffle,
        shuffle_block=dataset.shuffle_block,
        first_step=dataset.first_step,
        global_batch_at={change.step: change.global_batch for change in dataset.batch_changes},
    )


class Dataset(data.Dataset[Any]):
    """This rank's remaining samples of one of the job's datasets, read through the mount.

    A sample is its bytes, or what `transform` makes of them. While the daemon is away, reads wait
    for up to `timeout` seconds.

    Attributes:
        batches: The `batch_sampler` that gives each step's share.
    """

    def __init__(
        self,
        owner: Training | Job,
        name: str,
        transform: Callable[[bytes], Any] | None = None,
        *,
        timeout: float = DEFAULT_TIMEOUT_SECONDS,
    ) -> None:
        job, step = _job_and_step(owner)
        self._parts = parts = Parts(job.data_dir(name), job.data_rank, timeout)
        self._transform = transform
        self.batches = _Batches(job, parts.batches, step, lambda at: [*parts.shares.positions(at)])

    def loader(self, **options: Any) -> data.DataLoader[Any]:
        """A DataLoader that gives one batch for each step from the loop's present one on."""
        return self.batches.loader(self, **options)

    def __len__(self) -> int:
        return len(self._parts)

    def __getitem__(self, index: int) -> Any:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        samples = self._parts.read(indices)
        return samples if self._transform is None else list(map(self._transform, samples))

    def __getstate__(self) -> dict[str, Any]:
        """A spawned DataLoader worker gets no sampler, which follows this process's loop."""
        return {**vars(self), "batches": None}
