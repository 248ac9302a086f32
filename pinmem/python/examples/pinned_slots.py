"""A DataLoader whose workers collate straight into pinned memory.

With `pin_memory=True`, a worker collates a batch into shared memory, and one thread of the trainer
copies it into pinned memory. Here the workers are forked after a ring of pinned slots has been made, so
each batch is written once, and only its slot's number goes through the loader's queue.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader

import pinmem.torch

PREFETCH = 2


class SlotLoader:
    """Yields each batch of `dataset`, whose samples are tensors of one shape, on `device`."""

    def __init__(self, dataset: Any, batch_size: int, workers: int, device: str) -> None:
        self.dataset, self.batch_size, self.workers, self.device = (
            dataset,
            batch_size,
            workers,
            device,
        )
        # Workers are at most this many batches ahead of the one that is being uploaded.
        slots, sample = 1 + PREFETCH * workers, dataset[0]
        self.slots = pinmem.torch.empty(slots, batch_size, *sample.shape, dtype=sample.dtype)

    def __getitem__(self, task: tuple[int, Sequence[int]]) -> tuple[int, int]:
        """Runs in a worker."""
        slot, indices = task
        for row, index in zip(self.slots[slot], indices):
            row.copy_(self.dataset[index])
        return slot, len(indices)

    def __iter__(self) -> Iterator[torch.Tensor]:
        batches = torch.split(torch.randperm(len(self.dataset)), self.batch_size)
        tasks = [(number % len(self.slots), it.tolist()) for number, it in enumerate(batches)]
        me: Any = self
        options: dict[str, Any] = {"prefetch_factor": PREFETCH, "multiprocessing_context": "fork"}
        for slot, count in DataLoader(me, None, sampler=tasks, num_workers=self.workers, **options):
            # The copy ends before the next batch is asked for, which is when its slot is given out.
            yield self.slots[slot, :count].to(self.device, copy=True)


def main() -> None:
    images = torch.arange(250, dtype=torch.uint8).reshape(-1, 1, 1, 1).expand(-1, 3, 64, 64)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    seen = torch.cat(list(SlotLoader(images, batch_size=16, workers=3, device=device))).cpu()
    if not torch.equal(seen[seen[:, 0, 0, 0].argsort()], images):
        raise SystemExit("a batch arrived wrong")
    print(f"verified: {len(seen)} images reached {device}")


if __name__ == "__main__":
    main()
