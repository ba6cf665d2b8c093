"""The limits of the numbers that users give for a validation."""

from typing import Optional

from migrate.errors import InputError


def check_numbers(runs: int, rtol: Optional[float], atol: Optional[float]) -> None:
    if runs < 1:
        raise InputError(f"--runs is {runs}.", "The engine must run at least once.")
    for flag, value in (("--rtol", rtol), ("--atol", atol)):
        if value is not None and not 0 <= value < 1:
            problem = f"{flag} is {value}, and must be at least 0 and below 1."
            raise InputError(problem, "With 1 or more, no check could fail.")
