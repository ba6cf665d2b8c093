"""95% intervals for shares of independent samples."""

from __future__ import annotations

import math

Z_95 = 1.959964


def wilson(share: float, count: int) -> tuple[float, float]:
    """Return the 95% Wilson interval of a share that was found in `count` independent samples."""
    spread = Z_95**2 / count
    middle, half = share + spread / 2, math.sqrt(spread * share * (1 - share) + spread**2 / 4)
    return max((middle - half) / (1 + spread), 0.0), min((middle + half) / (1 + spread), 1.0)


def paired(lost: int, gained: int, count: int) -> tuple[float, float]:
    """Return Agresti and Min's interval of (lost - gained) / count, for two models on the same samples."""
    total = count + 2
    half = Z_95 * math.sqrt(lost + gained + 1 - (lost - gained) ** 2 / total) / total
    return max((lost - gained) / total - half, -1.0), min((lost - gained) / total + half, 1.0)
