"""The envs of a simulator that lives on the run's device."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from canter.capturing import capture
from canter.collectors.flat import warn_of_restart
from canter.core import snapshot
from canter.core.errors import EnvOutputError
from canter.core.record import FlatPolicy, Record, next_key
from canter.core.seeding import derive_seed
from canter.core.spaces import assemble, pick, walk_space
from canter.core.transfers import download
from canter.envs.adapters.lasting_state import offered, offers_state
from canter.envs.adapters.stacks import layers
from canter.envs.adapters.tensor_env import TensorEnv
from canter.training.experience.base import Experience
from canter.training.experience.envs import Envs
from canter.training.experience.infos import InfoLog
from canter.training.experience.tallies import DeviceMoments, Tally
from canter.training.networks.acting import evaluating
from canter.training.networks.policy import DRAWS
from canter.training.spaces.features import OBSERVATION_CLIP, OBSERVATION_EPS

_REWARD = ("next", "reward")


class DeviceEnvs(Envs):
    """Its batches are dicts of tensors. Between two rows of metrics it neither reads a number nor moves a tensor."""

    def __init__(self, env: TensorEnv, interface: Any, settings: Any) -> None:
        Experience.__init__(self, interface, settings)
        self._env, self.device, self._infos = env, torch.device(settings.device), InfoLog()
        self._tally = Tally(env.num_envs, settings, self.device)
        moments: dict[str, Any] = {}
        if settings.normalize_observations and interface.features.vector_size:
            moments["observation"] = DeviceMoments((interface.features.vector_size,), self.device)
        if settings.normalize_rewards:
            moments["peak" if self._tally.by_peak else "reward"] = self._tally.scale
        self._moments |= moments
        self._info_sums: dict[str, Tensor] = {}  # Each with its count.
        self._seen: Record = {}  # The features that the next step starts from, and what the head carries on.
        self._seed = derive_seed(settings.seed, "env")

    def follow(self, actor: Any, steps: int) -> None:
        self._actor, self._steps = actor, steps
        self._step = _Step(actor, self.interface, self._moments.get("observation"), self._tally)
        self._act, self._observe = (
            _captured(each, self._settings) for each in (self._step.act, self._step.observe)
        )

    def collect(self, **options: Any) -> Record:
        batch = self._roll_out(options)
        return batch | {_REWARD: self._tally.scaled(batch[_REWARD])}

    def _roll_out(self, options: dict[str, Any], policy: FlatPolicy | None = None) -> Record:
        """A `policy` is that of a warm-up, for which the actions are drawn here."""
        if not self._seen:
            self._seen = self._step.started(self._entries(self._env.reset(self._seed)))
        numbers = {name: torch.full((), float(value), device=self.device) for name, value in options.items()}
        with evaluating(self._actor):
            steps = [self._take_step(numbers, at_random=policy is not None) for _ in range(self._steps)]
        self._count(self._env.num_envs * self._steps)
        return {key: torch.stack([step[key] for step in steps], 1) for key in steps[0]}

    def _take_step(self, options: dict[str, Tensor], at_random: bool) -> Record:
        space, codec = self.interface.action_space, self.interface.action_codec
        step, actions = self._act(self._seen, options, at_random)
        leaves = dict[Any, Any](walk_space(space))
        action = assemble(space, (), lambda path: _as_taken(actions[codec.key_at(path)], leaves[path]))
        outcome = self._env.step(action)
        last = None if outcome.last is None else self._entries(outcome.last)
        after, seen = self._observe(self._seen, self._entries(outcome.observation), last, *outcome[2:5])
        if "noise" in self._seen:
            seen["noise"] = step.pop(("next", "noise"), self._seen["noise"])
        self._seen = seen
        self._add_infos(outcome.info, after["next", "done"][:, 0])
        return step | after

    def _entries(self, observation: Any) -> Record:
        codec, entries = self.interface.observation_codec, {}
        for path, _ in walk_space(self.interface.observation_space):
            key, value = codec.key_at(path), pick(observation, path)
            entries[key] = value.reshape(self._env.num_envs, *codec.spec[key].shape)
        return entries

    def _add_infos(self, info: Mapping[str, Any], done: Tensor) -> None:
        for name, column in _columns_in(info, done):
            counted = done & column.isfinite()
            sums = torch.stack([torch.where(counted, column, 0.0).sum(), counted.sum().float()])
            self._info_sums[name] = self._info_sums[name] + sums if name in self._info_sums else sums

    def _as_learned(self, raw: Record) -> Record:
        return self._normalized(raw | {_REWARD: self._tally.scaled(raw[_REWARD])})

    def _reward_scale(self) -> float:
        return float(self._tally.scale.divisor()) if self._tally.scales else 1.0

    def _change_envs(self, change: Any) -> list[Any]:
        self._changes.append(change)
        return [change(self._env.env)]

    def _drain_figures(self) -> dict[str, float]:
        read = download(
            {(name,): sums for name, sums in self._info_sums.items()} | {"ended": self._tally.ended}
        )
        if not self._step.is_finite:
            raise EnvOutputError(
                f"Before frame {self.frames:,}, the env gave an observation or a reward that is not finite. "
                "Mend the env."
            )
        count, returns, lengths = read.pop("ended").tolist()
        self._tally.ended.zero_()
        self._info_sums.clear()
        self._infos.absorb(
            {"sums": {key[0]: sums.tolist() for key, sums in read.items() if sums[1]}, "episodes": count}
        )
        episodes = (
            {"episodes": int(count), "return": returns / count, "length": lengths / count} if count else {}
        )
        return episodes | self._infos.drain()

    def _state(self) -> dict[str, Any]:
        base = layers(self._env.env)[-1]
        own = {
            "running": self._tally.running,
            "ended": self._tally.ended,
            "seen": self._seen,
            "sums": self._info_sums,
        }
        own |= {"env": offered(base) if self._seen and offers_state(base) else None}
        return Experience._state(self) | {"on device": own, "infos": self._infos.state_dict()}

    def _restore(self, state: dict[str, Any]) -> None:
        Experience._restore(self, state)
        for change in self._changes:
            change(self._env.env)
        own = tree_map_only(
            Tensor, lambda tensor: tensor.to(self.device, copy=True), state.get("on device", {})
        )
        if own:
            self._tally.ended.copy_(own["ended"])
            self._info_sums = own["sums"]
            self._infos.absorb(state["infos"])
        if own.get("env"):
            self._env.reset(self._seed)
            layers(self._env.env)[-1].load_state_dict(snapshot.thaw(own["env"]))
            self._tally.running.copy_(own["running"])
            self._seen = own["seen"]
        elif self.frames:
            warn_of_restart()
            self._restarts, self._seed = (
                self.frames,
                derive_seed(self._settings.seed, f"env at {self.frames}"),
            )

    def _close(self) -> None:
        if not self._closed:
            self._closed = True
            self._env.close()


class _Step:
    """What happens before and after the simulator's step. It reaches no simulator, so it can be captured."""

    def __init__(self, actor: Any, interface: Any, moments: Any, tally: Tally) -> None:
        self._actor, self._features, self._actions = actor, interface.features, interface.actions
        self._moments, self._tally = moments, tally
        self.is_finite = torch.ones((), dtype=torch.bool, device=tally.ended.device)

    def started(self, entries: Record) -> Record:
        seen, rows = self._own_features(entries), self._tally.running.shape[1]
        if self._moments:
            self._moments.update(seen["observation"])
        return seen | {
            key: self._tally.ended.new_zeros(rows, size) for key, size in self._actor.head._carried().items()
        }

    @torch.no_grad()
    def act(self, seen: Record, options: dict[str, Tensor], at_random: bool) -> tuple[Record, Record]:
        """The step so far, and the env's actions."""
        step, head = self._learned(seen), self._actor.head
        rows, device = self._tally.running.shape[1], self.is_finite.device
        if at_random:
            drawn = torch.rand(rows, self._actions.size, device=device)
            step["action"] = (
                (drawn + step.get("action_mask", 0)).argmax(1) if self._actions.discrete else 2 * drawn - 1
            )
        else:
            noise = {kind: DRAWS[kind](rows, count, device=device) for kind, count in head._noise().items()}
            step |= head._draw(head(self._actor._encode(step)[0]), seen | noise, **options)
        return step, self._actions(step["action"])

    @torch.no_grad()
    def observe(
        self,
        before: Record,
        entries: Record,
        last: Record | None,
        reward: Tensor,
        terminated: Tensor,
        truncated: Tensor,
    ) -> tuple[Record, Record]:
        """What belongs under "next", and the features that the following step starts from."""
        done, seen = terminated | truncated, self._own_features(entries)
        # Where the simulator keeps the last observation to itself, the one before it is the nearest there is.
        ending = before if last is None else self._features(last)
        following = {
            key: torch.where(done.view(-1, *[1] * (x.ndim - 1)), ending[key], x) for key, x in seen.items()
        }
        if self._moments:
            self._moments.update(seen["observation"])
        for values in reward, *(each for each in seen.values() if each.is_floating_point()):
            self.is_finite &= values.isfinite().all()
        outcome = {
            "reward": self._tally.add(reward, done, terminated),
            "done": done,
            "terminated": terminated,
        }
        after = self._learned(following) | {name: column[:, None].clone() for name, column in outcome.items()}
        return {next_key(key): each for key, each in after.items()}, seen

    def _own_features(self, entries: Record) -> Record:
        """Copies, since a simulator may refill its tensors."""
        return {key: each.clone() for key, each in self._features(entries).items()}

    def _learned(self, features: Record) -> Record:
        step = {key: each for key, each in features.items() if key != "noise"}
        if not self._moments:
            return step
        raw = step["observation"]
        return step | {
            "raw_observation": raw,
            "observation": self._moments.normalize(raw, OBSERVATION_EPS, OBSERVATION_CLIP),
        }


def _captured(function: Any, settings: Any) -> Any:
    return capture(function) if settings.backend == "fused" else function


def _as_taken(action: Tensor, space: Any) -> Tensor:
    """A copy, since a simulator may clip or scale its action in place."""
    return action.reshape(len(action), *space.shape).clone()


def _columns_in(info: Mapping[str, Any], done: Tensor, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    """The entries that hold one number for each env."""
    for key, value in info.items():
        if str(key).startswith(("_", "final_")):
            continue
        if isinstance(value, Mapping):
            yield from _columns_in(value, done, f"{prefix}{key}/")
        elif isinstance(value, Tensor) and value.shape == done.shape and value.device == done.device:
            yield f"{prefix}{key}", value.float()
