"""Keeps the training on a tensor env's device, where nothing stands in the way."""

from typing import Any

import torch

from canter.core.errors import UsageError
from canter.core.options import flag
from canter.envs.adapters.tensor_env import TensorEnv
from canter.sources.envs.source import EnvSource
from canter.sources.instances import require_room_to_evaluate
from canter.sources.user_code import users_code
from canter.training.experience.device_envs import DeviceEnvs
from canter.training.spaces.interface import starts_in


def tensor_experience(source: EnvSource, settings: Any, obstacle: str | None) -> Any:
    """`obstacle` is the algorithm's own reason to go through the host, if it has one."""
    if obstacle := obstacle or _obstacle(source, settings):
        experience = source.make_experience(settings)
        experience._notes.append(through_the_host(obstacle))
        return experience

    def make(rows: int) -> TensorEnv:
        with users_code(source._making):
            return TensorEnv(source._maker(**{"num_envs": rows} if source._sizes_itself else {}))

    if _placed((env := make(settings.num_envs)).device) != _placed(source.device):
        env.close()
        raise UsageError(
            f"With one row the env was on {source.device}, and with {settings.num_envs} it is on {env.device}. "
            'Have its maker name the device, as ManiSkill\'s sim_backend="physx_cuda" does.'
        )
    require_room_to_evaluate(make, env, settings)
    experience = DeviceEnvs(env, source.interface, settings)
    experience._notes.append(f"All of the training stays on {source.device}.")
    return experience


def through_the_host(obstacle: str) -> str:
    return f"The env's tensors pass through the host on every step, because of {obstacle}."


def _placed(device: Any) -> torch.device:
    """With its number, which "cuda" leaves open."""
    return torch.empty(0, device=device).device


def _obstacle(source: EnvSource, settings: Any) -> str | None:
    interface = source.interface
    action_starts = starts_in(interface.action_codec.keys, interface.action_space)
    causes = {
        "--device": _placed(settings.device) != _placed(source.device),
        "--num-envs": not source._sizes_itself and settings.num_envs != source.rows_per_env,
        "--frame-stack": settings.frame_stack > 1,
        "--warmup-hold": getattr(settings, "warmup_hold", 1) > 1,
        "its mask, which is no part of the observation": interface.mask_beside,
        "a choice that does not count from 0": interface.observation_starts or action_starts,
    }
    causes |= {flag(name): getattr(settings, name, None) for name in ("workers", "recurrent", "her")}
    return next((cause for cause, holds in causes.items() if holds), None)
