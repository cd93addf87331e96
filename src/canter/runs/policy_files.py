"""The last and the best policy of a run, on disk. `docs/runs.md` gives their format."""

import contextlib
import hashlib
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import safetensors.torch
import torch
import xxhash

from canter.core.archive import checksum
from canter.core.atomic import atomic_write, require_disk_space
from canter.core.errors import UsageError
from canter.core.terminal import shell_word
from canter.runs.config import FORMAT
from canter.training.networks.estimates import CriticWeights

MODEL_FOLDERS = ("model", "best-model")  # Of a policy that has `save_pretrained`: the last, and the best.
_DAMAGE = safetensors.SafetensorError, FileNotFoundError, KeyError, TypeError, ValueError


class StoredPolicy(NamedTuple):
    interface: dict[str, Any]
    weights: dict[str, torch.Tensor] | None  # None where the interface names the `folder` that holds them.
    frames: int


class PolicyFiles:
    """The part of a `RunFolder` that an agent is loaded from."""

    path: Path

    def policy_file(self, best: bool) -> Path:
        return self.path / ("best.safetensors" if best else "policy.safetensors")

    def save_policy(self, policy: Any, frames: int, best_return: float | None = None) -> None:
        """Write the last policy or, with the return that it got, the best one.

        One that has `save_pretrained` keeps its weights in a folder of its own, and the file only describes it.
        """
        best = best_return is not None
        description = {"format": FORMAT, "frames": frames, "interface": policy.interface.to_json()}
        description |= {"return": best_return} if best else {}
        if critics := getattr(policy, "_critics", None):
            about = {"format": FORMAT, "frames": frames, "reward_scale": critics.reward_scale}
            _write(self._critics_file(best), about, critics.tensors)
        if not hasattr(policy, "save_pretrained"):
            _write(self.policy_file(best), description, policy.state_dict())
            return
        # Two files cannot be replaced at once. The description goes first, and also holds that of the old weights.
        with contextlib.suppress(UsageError):
            description["earlier"] = self._read_policy_file(best)[0]
        with _replacing_model(policy, self.path / MODEL_FOLDERS[best]) as digest:
            _write(self.policy_file(best), description | {"model": digest}, {})

    def read_policy(self, best: bool) -> StoredPolicy:
        description, tensors = self._read_policy_file(best)
        interface, frames = description["interface"], description.get("frames", 0)
        if "model" in description:
            return StoredPolicy(interface | {"folder": str(self.path / MODEL_FOLDERS[best])}, None, frames)
        return StoredPolicy(
            {key: value for key, value in interface.items() if key != "folder"}, tensors, frames
        )

    def read_critics(self, best: bool, frames: int) -> CriticWeights | None:
        """Those that go with the policy of so many frames. An agent acts without them, so they may be lost."""
        with contextlib.suppress(*_DAMAGE):
            about, tensors = _read(self._critics_file(best))
            if about["format"] <= FORMAT and about["frames"] == frames:
                return CriticWeights(tensors, about["reward_scale"])
        return None

    def _critics_file(self, best: bool) -> Path:
        return self.path / ("best-critics.safetensors" if best else "critics.safetensors")

    def policy_frames(self, best: bool = False) -> int | None:
        """How far the policy was trained, which may be further than the last checkpoint. None if it is lost."""
        try:
            return self._read_policy_file(best)[0].get("frames")
        except UsageError:
            return None

    def best_return(self) -> float | None:
        """The return of the best policy, which may be newer than the last checkpoint. None if it is lost."""
        try:
            return self._read_policy_file(best=True)[0].get("return")
        except UsageError:
            return None

    def _read_policy_file(self, best: bool) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
        path, resume = self.policy_file(best), f"`canter resume {shell_word(self.path)}`"
        if not path.is_file():
            remedy = "Train with --eval-every to keep one." if best else f"{resume} writes it."
            raise UsageError(f"{self.path} has no {path.name}. {remedy}")
        try:
            description, tensors = _read(path)
            if description["format"] <= FORMAT and "model" in description:
                path = self.path / MODEL_FOLDERS[best]
                digest, earlier = _model_checksum(path), description.pop("earlier", {})
                description = description if description["model"] == digest else earlier
                if description.get("model") != digest:
                    raise ValueError("its weights do not match their checksum")
        except _DAMAGE as error:
            remedy = "Leave out --best." if best else f"{resume} writes it again."
            raise UsageError(f"{path} is damaged ({error}). {remedy}") from None
        if description["format"] > FORMAT:
            raise UsageError(
                f"{path} has format {description['format']}, and this canter reads up to {FORMAT}. Upgrade canter."
            )
        return description, tensors


def _write(path: Path, description: dict[str, Any], weights: Mapping[str, torch.Tensor]) -> None:
    tensors = {
        name: each.cpu().clone(memory_format=torch.contiguous_format) for name, each in weights.items()
    }
    description["checksum"] = checksum(tensors, description)
    with atomic_write(path) as file:
        # One entry, because safetensors writes several in a changing order.
        file.write(safetensors.torch.save(tensors, {"canter": json.dumps(description)}))


def _read(path: Path) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    with safetensors.safe_open(path, "pt") as file:
        description = json.loads(file.metadata()["canter"])
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    stored = description.pop("checksum", None)  # Early runs have none.
    if description["format"] <= FORMAT and stored not in (None, checksum(tensors, description)):
        raise ValueError("it does not match its checksum")
    return description, tensors


@contextlib.contextmanager
def _replacing_model(policy: Any, folder: Path) -> Iterator[str]:
    """Gives the checksum of weights that take the old ones' place after the block. No other file changes in a run."""
    partial = folder.with_name(f".{folder.name}.partial")  # The run's lock makes it ours.
    shutil.rmtree(partial, ignore_errors=True)
    require_disk_space(folder.parent, sum(weight.nbytes for weight in policy.parameters()), str(folder))
    try:
        policy.save_pretrained(partial)
        files = [path for path in partial.rglob("*") if path.is_file()]
        for path in files:
            shutil.copymode(partial / "config.json", path)  # safetensors lets only the owner read.
            with path.open("ab") as file:
                os.fsync(file.fileno())
        yield _model_checksum(partial)
        if not folder.exists():
            partial.rename(folder)
            return
        for path in files:
            (target := folder / path.relative_to(partial)).parent.mkdir(exist_ok=True)
            path.replace(target)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _model_checksum(folder: Path) -> str:
    with (folder / "model.safetensors").open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()
