"""How much of each unit is unused."""

from collections.abc import Iterable, Set
from dataclasses import dataclass, field

from scheduler_plugins.policy.state import WHOLE, Unit


@dataclass
class Room:
    whole: set[Unit] = field(default_factory=set)
    parts: dict[Unit, int] = field(default_factory=dict)  # A unit that is in neither is full.

    def copy(self) -> "Room":
        return Room(set(self.whole), dict(self.parts))

    def left_on(self, unit: Unit) -> int:
        return WHOLE if unit in self.whole else self.parts.get(unit, 0)

    def fitting(self, share: int, among: Set[Unit]) -> set[Unit]:
        units = self.whole & among
        if share < WHOLE:
            units.update(unit for unit, left in self.parts.items() if left >= share and unit in among)
        return units

    def change(self, units: Iterable[Unit], by: int) -> None:
        for unit in units:
            self.set(unit, self.left_on(unit) + by)

    def set(self, unit: Unit, left: int) -> None:
        self.whole.discard(unit)
        self.parts.pop(unit, None)
        if left == WHOLE:
            self.whole.add(unit)
        elif left:
            self.parts[unit] = left
