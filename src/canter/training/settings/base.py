"""The settings that every algorithm has, and those of every algorithm that acts in an env."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Self

from canter.core.errors import UsageError
from canter.core.options import flag, options_of, setting


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    """The settings of every algorithm. A subclass is a frozen dataclass too, and each of its fields is a flag."""

    _LENGTHS: ClassVar[tuple[str, ...]] = (
        "frames",
        "minutes",
    )  # A run has one of them, and the others are None.

    seed: int = setting(0, "fixes every random stream", at_least=0, below=2**63)
    frames: int | None = setting(1_000_000, "env steps to train for, rounded up to whole batches", at_least=1)
    minutes: float | None = setting(
        None, "train for this long by the clock instead; schedules stretch over it", above=0
    )
    env_args: dict[str, Any] = setting({}, "KEY=VALUE arguments of the env's constructor")
    preset: bool = setting(True, "start from the settings tuned for this env, if there are any")
    init_from: str | None = setting(None, "a run of any algorithm whose policy to start from")

    lr: float = setting(3e-4, "Adam's learning rate", above=0)
    lr_schedule: Literal["constant", "linear"] = setting("constant", "linear falls to 0 over the run")
    adam_eps: float = setting(1e-8, "Adam's epsilon", above=0)
    max_grad_norm: float | None = setting(None, "clip the gradient to this norm", above=0, at_most=math.inf)

    ray: str | None = setting(
        None, "collect in --workers Ray actors (2 by default): local, auto or a cluster's HOST:PORT"
    )
    device: str = setting(
        "auto", "cpu, cuda, cuda:N or mps; auto takes a GPU for images, own torsos and tensor envs"
    )
    backend: Literal["auto", "fused", "torch", "compile"] = setting(
        "auto", "how updates are computed; auto and fused replay them as captured machine code"
    )
    threads: int | None = setting(
        None, "CPU threads; by default derived from the layer sizes", at_least=1, at_most=1024
    )

    log_every: int | None = setting(
        None, "frames between rows of metrics; by default 1/200 of the run", at_least=1
    )
    checkpoint_every: int | None = setting(
        None, "frames between checkpoints; by default about a minute", at_least=1
    )
    eval_every: int | None = setting(
        None, "frames between evaluations, which keep the best policy", at_least=1
    )
    eval_episodes: int = setting(20, "episodes in each evaluation, and in the final one", at_least=1)
    stop_at: float | None = setting(None, "stop once an evaluation reaches this return")
    tensorboard: bool = setting(False, "also write the metrics for TensorBoard")
    track: tuple[Literal["wandb", "mlflow"], ...] = setting(
        (), "also send settings and metrics to wandb or mlflow"
    )

    def reconciled(self, given: Mapping[str, Any]) -> Self:
        """These settings, changed so that none contradicts another. Raise for those that the user has `given`."""
        return self

    def refuse_changed(self, names: Iterable[str], message: str) -> None:
        """Raise a `UsageError` if one of these settings is not at its default. Its flag fills the `{}` of `message`."""
        for name in names:
            if getattr(self, name) != getattr(type(self), name):
                raise UsageError(message.format(flag(name)))

    def _implied(self) -> dict[str, Any]:
        """The defaults that some of these settings call for in others. They beat a preset."""
        return {}

    def _with_one_length(self, given: Mapping[str, Any]) -> Self:
        """One that the user has `given` beats that of a preset or a default."""
        lengths = [name for name in self._LENGTHS if given.get(name)]
        if len(lengths) > 1:
            raise UsageError(f"Give {flag(lengths[1])} or {flag(lengths[0])}, not both.")
        if not (lengths := lengths or [name for name in self._LENGTHS if getattr(self, name)]):
            raise UsageError(f"Say how long to train, with --minutes or {flag(self._LENGTHS[0])}.")
        unset: Any = {name: None for name in self._LENGTHS if name != lengths[0]}
        return replace(self, **unset)

    def _lengthened(self, **lengths: Any) -> dict[str, Any]:
        """The settings to change so that the run lasts for that many `frames`, or `minutes`."""
        read = {name: options_of(type(self))[name].read(length) for name, length in lengths.items()}
        alone: Any = dict.fromkeys(self._LENGTHS) | read
        changed = replace(self, **alone)._with_one_length(read)
        return {name: getattr(changed, name) for name in self._LENGTHS}


@dataclass(frozen=True, kw_only=True)
class EnvSettings(RunSettings):
    """Adds the envs, the networks and the normalisers."""

    num_envs: int = setting(1, "envs that step side by side", at_least=1, at_most=2**20)
    workers: int = setting(
        0, "processes that step the envs; 0 steps them in this one", at_least=0, at_most=1024
    )
    wrappers: tuple[str, ...] = setting(
        (), "Gymnasium wrappers, innermost first, each as module:Class or module:Class(key=value)"
    )
    frame_stack: int = setting(1, "how many of the last observations the agent sees", at_least=1, at_most=256)
    eval_env: str | None = setting(None, "another env in which to evaluate, and to judge the best policy")
    eval_env_args: dict[str, Any] = setting({}, "KEY=VALUE arguments of the env in which to evaluate")
    handover_frames: int = setting(
        50_000,
        "with --init-from, how long the actor is held near a policy that brings no critics",
        at_least=0,
    )
    hidden: tuple[int, ...] = setting((64, 64), "widths of the hidden layers", at_least=1)
    activation: Literal["tanh", "relu"] = setting("tanh", "activation of the hidden layers")
    network: str | None = setting(
        None, "module:callable that makes your own torso, put before the hidden layers"
    )
    max_entities: int | None = setting(
        None,
        "room for the entities of a Sequence; by default from the env's first steps",
        at_least=1,
        at_most=2**16,
    )
    gamma: float = setting(0.99, "discount", at_least=0, at_most=1)

    normalize_observations: bool = setting(True, "standardise vector observations by running statistics")
    normalize_rewards: bool = setting(
        True, "divide rewards by the running deviation of the discounted return"
    )
    clip_rewards: bool = setting(False, "learn from rewards clipped to ±1; reported returns are not clipped")
    action_mask: bool = setting(
        True, "choose only among the actions that the env's mask allows, if it has one"
    )

    @classmethod
    def defaults_for(cls, interface: Any) -> dict[str, Any]:
        """The settings that suit these spaces better than the plain defaults do."""
        defaults: dict[str, Any] = {}
        if interface.features.all_discrete:  # A rare one-hot would be scaled far out of range.
            defaults["normalize_observations"] = False
        if interface.atari:
            defaults |= {
                "clip_rewards": True,
                "normalize_rewards": False,
                "frames": 10**7,
                "eval_episodes": 8,
            }
        return defaults

    def _rows_per_update(self) -> int:
        """How many rows go through the networks at once, which sets the number of threads."""
        rollout = self.num_envs * (getattr(self, "rollout_steps", None) or 1)
        return getattr(self, "minibatch_size", None) or getattr(self, "batch_size", rollout)

    def _memory_needed(self, interface: Any) -> tuple[int, str]:
        """Roughly the bytes of data that a run holds, and the flags that set them."""
        steps = self.num_envs * (getattr(self, "rollout_steps", None) or 1)
        remembered = getattr(self, "memory_size", 0) * getattr(self, "recurrent", False)
        # A memory's state is kept before and after each step. An update keeps every layer's output and gradient.
        kept = steps * (4 * interface.features.nbytes + 64 + 8 * remembered)
        used = min(self._rows_per_update(), steps) * 8 * (sum(self.hidden) + 4 * remembered)
        return kept + used, "--num-envs or --rollout-steps" + ", or --memory-size" * bool(remembered)
