"""What the families of counts share."""

import math
from dataclasses import dataclass
from typing import Any

from l2ejax.execution.arrays import Arr
from l2ejax.models.base import Params
from l2ejax.models.links import Linkable


@dataclass(frozen=True)
class Count(Linkable):
    """A family on 0, 1, 2, …"""

    discrete = True

    def bounds(self, params: Params) -> tuple[Any, Any]:
        return 0.0, math.inf

    def guess(self, y: Arr, known: Params) -> Arr:
        return y + 0.5
