"""The Control Suite's rewards at the speed of plain floats.

Nearly every task shapes its reward with `rewards.tolerance`, which makes a dozen NumPy calls on one number
and often costs more than the physics.
"""

import functools
import math
import types
from collections.abc import Callable
from typing import Any

import numpy as np


@functools.cache
def quick_reward(task_class: Any) -> Callable[[Any, Any], float]:
    """The class's own `get_reward`, seeing our `tolerance`. dm_control's modules are left as they are."""
    from dm_control.utils import rewards

    method = task_class.get_reward
    if method.__globals__.get("rewards") is not rewards:
        return method
    ours = types.SimpleNamespace(**vars(rewards) | {"tolerance": _quick_tolerance(rewards.tolerance)})
    namespace = method.__globals__ | {"rewards": ours}
    return types.FunctionType(method.__code__, namespace, None, method.__defaults__, method.__closure__)


def _quick_tolerance(general: Callable[..., Any]) -> Callable[..., Any]:
    def tolerance(
        x: Any,
        bounds: Any = (0.0, 0.0),
        margin: float = 0.0,
        sigmoid: str = "gaussian",
        value_at_margin: float = 0.1,
    ) -> Any:
        """1 inside `bounds`, falling to `value_at_margin` at a distance of `margin`."""
        lower, upper = bounds
        if isinstance(x, float) and lower <= upper and margin >= 0:
            value = float(x)
            if lower <= value <= upper:
                return 1.0
            if margin == 0:
                return 0.0
            distance = float((lower - value if value < lower else value - upper) / margin)
            if sigmoid == "linear" and 0 <= value_at_margin < 1:
                scaled = distance * (1 - value_at_margin)
                return 1 - scaled if scaled < 1 else 0.0
            if sigmoid == "gaussian" and 0 < value_at_margin < 1 and distance < 1e100:
                # NumPy's exp and log, since the C library's may differ in the last bit.
                scaled = distance * math.sqrt(-2 * np.log(value_at_margin))
                return float(np.exp(-0.5 * scaled**2))
        return general(x, bounds, margin, sigmoid, value_at_margin)

    return tolerance
