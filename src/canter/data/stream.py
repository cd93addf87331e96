"""The random numbers behind sampling, whose state can be saved."""

from typing import Any

import numpy as np
import torch

from canter.core.errors import UsageError


class Stream:
    """Draws from a torch generator, or from NumPy's with a seed. With neither, torch's global one seeds it."""

    def __init__(self, generator: torch.Generator | int | None) -> None:
        if generator is None:
            generator = int(torch.randint(2**62, (), device="cpu"))
        if not isinstance(generator, torch.Generator | int | np.integer):
            raise TypeError(f"generator is a torch.Generator or a seed, not a {type(generator).__name__}.")
        self._source = (
            generator if isinstance(generator, torch.Generator) else np.random.default_rng(generator)
        )

    def uniform(self, count: int) -> np.ndarray:
        """`count` doubles in [0, 1)."""
        source = self._source
        if isinstance(source, np.random.Generator):
            return source.random(count)
        return torch.rand(count, generator=source, dtype=torch.float64, device=source.device).cpu().numpy()

    def state(self) -> dict[str, Any]:
        if isinstance(self._source, np.random.Generator):
            return {"numpy": self._source.bit_generator.state}
        return {"torch": self._source.get_state(), "device": self._source.device.type}

    def restore(self, state: dict[str, Any]) -> None:
        """Go on as the saved stream would have, whatever kind of generator this one was given."""
        if "numpy" in state:
            self._source = np.random.default_rng()
            self._source.bit_generator.state = state["numpy"]
            return
        source = self._source
        if not isinstance(source, torch.Generator) or source.device.type != state["device"]:
            try:
                source = torch.Generator(state["device"])
            except RuntimeError as error:
                raise UsageError(f"The saved buffer's generator needs a {state['device']} device.") from error
        self._source = source.set_state(state["torch"])
