"""Stop a reference whose loop may never end. Loops that count to a limit are left to finish, however slow they are."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TypeVar

from migrate.frontends.model import RejectedError

T = TypeVar("T")

FEWEST_STEPS = 2_000
MOST_STEPS = 1_000_000
SECONDS = 15
"""Between those two, a run gets as many steps as fit in this time."""


class OutOfStepsError(Exception):
    """A run has spent its steps."""


class StepLimit:
    def __init__(self) -> None:
        self._steps = FEWEST_STEPS
        self._seconds: float = SECONDS

    def run(self, attempt: Callable[[int], T]) -> T:
        """Call `attempt(steps)` with more steps until it ends. Each endless run shortens the wait for the next."""
        steps = self._steps
        while True:
            start = time.monotonic()
            try:
                result = attempt(steps)
            except OutOfStepsError as error:
                affordable = int(steps * self._seconds / max(time.monotonic() - start, 1e-6))
                more = min(MOST_STEPS, 32 * steps, affordable)
                if more < 1.5 * steps:
                    self._seconds /= 2
                    raise RejectedError(f"a loop has not ended after {steps:,} steps") from error
                steps = more
            else:
                self._steps = steps
                return result
