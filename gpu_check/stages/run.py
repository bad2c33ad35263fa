"""What a stage is given: the folder, the device and its time."""

import time
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from ..results import Results

Cells = Mapping[str, object]  # a part of a measurement table's row
_GROWTH = 1.5  # The next case may take this many times as long as the longest so far.
# torch's allocator says the first. Near the limit, the driver or a library may fail before it does.
_OUT_OF_MEMORY = ("out of memory", "_STATUS_ALLOC_FAILED", "_ALLOCATION_FAILED")


def is_out_of_memory(error: Exception) -> bool:
    """Tell whether an error says that the GPU's memory is full."""
    return isinstance(error, RuntimeError) and any(text in str(error) for text in _OUT_OF_MEMORY)


@dataclass
class Run:
    """One run of a stage."""

    results: Results
    device: str  # cuda or cpu
    end_s: float  # when it should end, by the wall clock
    is_partial: bool = False  # it left cases for a later run
    failures: list[str] = field(default_factory=list)
    _longest_s: float = 0

    @property
    def left_s(self) -> float:
        """The time that the stage may still work for."""
        return self.end_s - time.time()

    def add_case(
        self, table: str, name: str, measure: Callable[[], Cells]
    ) -> dict[str, str] | None:
        """Return the row `name` of a table, and measure it first if the table lacks it.

        It is None if time is up, or the case is too large for the GPU, or it fails. In each event
        the stage goes on.
        """
        if row := self._saved(table, name):
            return row
        if self.left_s < _GROWTH * self._longest_s:
            self.is_partial = True
            return None
        print(name)
        start_s = time.monotonic()
        try:
            machine = self.results.findings("machine")
            own = {"id": name, "source": "gpu-check", "gpu": machine["gpu"], **measure()}
            notes = (machine["name"], f"torch {machine['versions']['torch']}", own.get("notes"))
            self.results.add_row(table, own | {"notes": "; ".join(map(str, filter(None, notes)))})
        except Exception as error:
            if is_out_of_memory(error):
                print("It ran out of memory, and is left out.")
                self.results.save("too_large", **{name: table})
            else:
                traceback.print_exc()
                self.failures.append(name)
        self._longest_s = max(self._longest_s, time.monotonic() - start_s)
        return self._saved(table, name)

    def _saved(self, table: str, name: str) -> dict[str, str] | None:
        return next((row for row in self.results.rows(table) if row["id"] == name), None)
