"""Keeps each page's bins on the device, on the host or on disk, and brings them past the kernels in turn."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import StrEnum
from itertools import cycle

import numpy as np

from gpuboost.data.kernels import BinningDevice, Slot
from gpuboost.data.layouts import Bins, Extent, Layout
from gpuboost.runtime.scratch import Scratch, Stored


class Tier(StrEnum):
    DEVICE = "device"
    HOST = "host"
    DISK = "disk"


@dataclass(frozen=True)
class Placement:
    """Of one data set's pages on one rank."""

    layout: Layout
    extents: Sequence[Extent]
    tiers: Sequence[Tier]
    slots: int = 0  # Buffers on the device, through which the other pages pass.

    @property
    def largest_page(self) -> int:
        return max(map(self.layout.size, self.extents), default=0)

    def sizes_in(self, *tiers: Tier) -> list[int]:
        pages = zip(self.extents, self.tiers, strict=True)
        return [self.layout.size(extent) for extent, tier in pages if tier in tiers]


class PagedBins:
    """Iterating gives each page's bins, for kernels that are launched before the next is taken.

    The slots load ahead, round and round, so a pass finds its first pages there already.
    """

    def __init__(self, placement: Placement, device: BinningDevice, scratch: Scratch) -> None:
        self.placement = placement
        self._device, self._scratch = device, scratch
        self._resident: dict[int, Bins] = {}
        self._away: list[np.ndarray | Stored] = []
        self._coming: Iterator[np.ndarray | Stored] | None = None
        sizes, reads_disk = placement.sizes_in(Tier.HOST, Tier.DISK), Tier.DISK in placement.tiers
        self._slots = deque(device.new_slot(max(sizes), reads_disk) for _ in sizes[: placement.slots])

    @property
    def is_resident(self) -> bool:
        return not self._slots

    @contextmanager
    def filling(self, number: int) -> Iterator[Bins]:
        """For each page in turn, before any is read."""
        layout, extent, tier = (
            self.placement.layout,
            self.placement.extents[number],
            self.placement.tiers[number],
        )
        size = layout.size(extent)
        if tier == Tier.DEVICE:
            self._resident[number] = layout.view(self._device.xp.empty(size, np.uint8), extent)
            yield self._resident[number]
            return
        slot = self._slots[0]
        yield layout.view(slot.data, extent)
        self._away.append(
            slot.kept_on_host(size) if tier == Tier.HOST else self._scratch.write(slot.on_host(size))
        )

    def __iter__(self) -> Iterator[Bins]:
        if self._slots and self._coming is None:
            self._coming = cycle(self._away)
            for slot in self._slots:
                self._load(slot)
        for number, extent in enumerate(self.placement.extents):
            if number in self._resident:
                yield self._resident[number]
                continue
            slot = self._slots[0]
            slot.await_load()
            yield self.placement.layout.view(slot.data, extent)
            self._load(slot)
            self._slots.rotate(-1)

    def _load(self, slot: Slot) -> None:
        assert self._coming is not None
        slot.load(next(self._coming))
