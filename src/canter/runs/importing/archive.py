"""Reads a Stable-Baselines3 zip. Beside each pickle in its JSON stands a description as text, and only that is read."""

import contextlib
import io
import json
import pickle
import re
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from canter.core.errors import UsageError

_TAKEN = "canter imports PPO, A2C, DQN, SAC, TD3 and DDPG with MLP policies"
_LARGEST_MEMBER = 2**31
_FAMILIES = {f"stable_baselines3.{name}.policies": name for name in ("dqn", "sac", "td3")}
_FAMILIES["stable_baselines3.common.policies"] = "ppo"


class Model:
    """A saved model.

    Attributes:
        data: the saved attributes of the algorithm. One that was pickled is a dict of its own attributes as text.
        weights: the `state_dict` of its policy.
        algorithm: canter's name for it.
        log_alpha: the logarithm of SAC's weight of the entropy, if that was learned.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with zipfile.ZipFile(path) as archive:
                if max(member.file_size for member in archive.infolist()) > _LARGEST_MEMBER:
                    raise ValueError("it unpacks to more than 2 GB")
                self.data: dict[str, Any] = dict(json.loads(archive.read("data")))
                weights = torch.load(io.BytesIO(archive.read("policy.pth")), "cpu", weights_only=True)
                self.log_alpha = _log_alpha(archive)
        except FileNotFoundError:
            raise UsageError(f"There is no file {path}.") from None
        except pickle.UnpicklingError:
            raise self.refusal("it holds more than tensors, and nothing is unpickled") from None
        except (zipfile.BadZipFile, KeyError, TypeError, ValueError, RuntimeError, EOFError) as error:
            raise UsageError(
                f"{path} is no zip that Stable-Baselines3's model.save wrote: {error}."
            ) from None
        if not (isinstance(weights, dict) and all(isinstance(each, Tensor) for each in weights.values())):
            raise self.refusal("its policy.pth is no dict of tensors")
        self.weights: dict[str, Tensor] = weights
        self.algorithm = self._algorithm()
        self._require_plain_policy()

    def refusal(self, cause: str) -> UsageError:
        return UsageError(f"{self.path} cannot be imported: {cause}.")

    def described(self, name: str) -> dict[str, Any]:
        own = self.data.get(name)
        return (
            {key: each for key, each in own.items() if key != ":serialized:"} if isinstance(own, dict) else {}
        )

    def number(self, name: str) -> float | None:
        """Also that of a constant schedule. None for a function."""
        if isinstance(value := self.data.get(name), int | float):
            return value
        constant = re.search(r"ConstantSchedule\(val=([\d.e+-]+)\)", str(self.described(name)))
        return float(constant[1]) if constant else None

    def of_space(self, space: str, name: str) -> Any:
        """An attribute of the saved space, such as its "low" bounds. None where the text leaves some numbers out."""
        value = self.described(space).get(name)
        with contextlib.suppress(ValueError, SyntaxError):
            if isinstance(value, str) and "..." not in value:
                return [float(word) for word in re.split(r"[\[\]\s,]+", value) if word]
        return None if isinstance(value, str) else value

    def activation(self) -> str:
        default = "Tanh" if self.algorithm in ("ppo", "a2c") else "ReLU"
        name = re.findall(r"\w+", str(self.described("policy_kwargs").get("activation_fn", default)))[-1]
        if name not in ("Tanh", "ReLU"):
            raise self.refusal(f"its activation is {name}, and canter's networks have Tanh or ReLU")
        return name.lower()

    def layers(self, *prefixes: str) -> list[tuple[Tensor, Tensor]]:
        """The weights and biases of the linear layers whose names start so, in order."""
        names = [
            name
            for prefix in prefixes
            for name in self.weights
            if re.fullmatch(rf"{prefix}(\.\d+)?\.weight", name)
        ]
        return [
            (self.weights[name].float(), self.weights[name.replace(".weight", ".bias")].float())
            for name in names
        ]

    def _algorithm(self) -> str:
        module = self.described("policy_class").get("__module__")
        if module not in _FAMILIES:
            raise self.refusal(f"its policy comes from {module}, and {_TAKEN}")
        if _FAMILIES[module] == "td3":
            return "td3" if self.data.get("policy_delay", 2) > 1 or self.layers("critic.qf1") else "ddpg"
        if _FAMILIES[module] != "ppo" or "n_epochs" in self.data:
            return _FAMILIES[module]
        if "cg_max_steps" in self.data:
            raise self.refusal(f"TRPO trained it, and {_TAKEN}")
        return "a2c"

    def _require_plain_policy(self) -> None:
        if self.data.get("use_sde"):
            raise self.refusal("it explores by gSDE (use_sde), which canter lacks")
        extractor = re.findall(
            r"\w+", str(self.described("policy_kwargs").get("features_extractor_class", ""))
        )[-1:]
        if any("features_extractor" in name for name in self.weights) or extractor not in (
            [],
            ["FlattenExtractor"],
            ["CombinedExtractor"],
        ):
            raise self.refusal(f"it has a CNN or a features extractor of its own, and {_TAKEN}")
        for name, weight in self.weights.items():
            is_linear = weight.ndim == 2 and name.replace(".weight", ".bias") in self.weights
            if not weight.isfinite().all() or not (is_linear or name.endswith((".bias", "log_std"))):
                raise self.refusal(f"{name} is not finite, or belongs to no plain linear layer")


def _log_alpha(archive: zipfile.ZipFile) -> float | None:
    if "pytorch_variables.pth" not in archive.namelist():
        return None
    variables = dict(torch.load(io.BytesIO(archive.read("pytorch_variables.pth")), "cpu", weights_only=True))
    return float(variables["log_ent_coef"].detach()) if "log_ent_coef" in variables else None
