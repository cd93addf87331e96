"""PettingZoo's parallel envs as canter envs."""

import random
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from canter.core import arrays, snapshot
from canter.core.errors import EnvOutputError, UsageError, import_extra
from canter.core.masks import MASK
from canter.core.record import FLAGS, Record, as_key
from canter.core.spaces import SpaceCodec
from canter.core.specs import Composite
from canter.core.specs.base import Device
from canter.envs.adapters import lasting_state
from canter.envs.adapters.agent_groups import AgentGroup, flag_spec, grouped, nested_keys
from canter.envs.base import EnvBase

_LONGEST_REPLAY = 30_000  # An episode is saved as its start and its actions. Longer ones are not kept.
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


class PettingZooWrapper(EnvBase):
    """A PettingZoo parallel env. Each group of agents has a nested TensorDict with a dimension for them.

    Args:
        return_state: also give `env.state()`, under `state`.
        group_map: the agents of each group. By default `red_0` and `red_1` make the group `red`.
        use_mask: allow agents to be absent, and mark those that act under `(group, "mask")`.
        categorical_actions: take discrete actions as indices, not one-hot.
        done_on_any: end the episode when the first agent ends, which is the default, and not the last.
    """

    _index_observations = _masks_parts = False

    def __init__(
        self,
        env: Any,
        return_state: bool = False,
        group_map: Mapping[str, Sequence[Any]] | None = None,
        use_mask: bool = False,
        categorical_actions: bool = True,
        seed: int | None = None,
        done_on_any: bool | None = None,
        *,
        device: Device = None,
    ) -> None:
        super().__init__(device=device, batch_size=())
        self._array_device = None
        self._env = env = as_parallel(env)
        self.use_mask, self.done_on_any = use_mask, done_on_any is None or done_on_any
        self.group_map = grouped(env, group_map)
        self._log: deque[Record] = deque(maxlen=_LONGEST_REPLAY)
        _, infos = self._begin({"seed": seed})  # Only an info shows whether it holds a mask.
        self.groups = [
            AgentGroup(
                name, agents, env, infos, self._index_observations, categorical_actions, self._masks_parts
            )
            for name, agents in self.group_map.items()
        ]
        for group in self.groups:
            if use_mask:
                group.specs["observation"]["mask"] = flag_spec(len(group.agents))
            if group.masked and isinstance(group.action_space, spaces.Discrete):
                self._mask_keys[group.name, "action"] = (group.name, MASK)
        specs = {
            kind: Composite({group.name: group.specs[kind] for group in self.groups})
            for kind in self.groups[0].specs
        }
        self._state_keys = {}
        if return_state:
            space = _state_space(env)
            self._states = SpaceCodec(space, "state", self._index_observations)
            self._state_keys = {
                k: as_key(path) for k, path in nested_keys(self._states, space, ("state",)).items()
            }
            specs["observation"].update({path: self._states.spec[k] for k, path in self._state_keys.items()})
        for kind, spec in specs.items():
            setattr(self, f"full_{kind}_spec", spec)
        if seed is not None:
            self.set_seed(seed)

    def _set_seed(self, seed: int) -> None:
        self._begin({"seed": seed})

    def _begin(self, arguments: dict[str, Any]) -> tuple[Any, Any]:
        self._start: dict[str, Any] = {"generators": self._generators(), "arguments": arguments}
        self._start["offered"] = self._offered() if "_alive" in vars(self) else None
        self._log.clear()
        self._latest: Record = {}
        result = self._env.reset(**arguments)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], Mapping)):
            raise EnvOutputError("A PettingZoo env's reset must return (observations, infos), two dicts.")
        self._alive = set(self._env.agents)
        return result[0], result[1] or {}

    def _reset_rows(self, mask: np.ndarray, given: Record, **options: Any) -> Record:
        observations, infos = self._begin(options)
        if not self._alive:
            raise EnvOutputError("After a reset, env.agents is empty. List the agents that act first.")
        return self._record(observations, infos, set(), set())

    def _step_rows(self, record: Record) -> Record:
        if not self._alive:
            raise UsageError("No agent is left in this episode. Reset the env.")
        taken = {key: arrays.copy(arrays.to_host(record[key])) for key in self.action_keys}
        actions = {agent: action for group in self.groups for agent, action in group.actions(taken).items()}
        result = self._env.step({agent: actions[agent] for agent in self._env.agents})
        self._log.append(taken)
        if not (isinstance(result, tuple) and len(result) == 5 and isinstance(result[1], Mapping)):
            raise EnvOutputError(
                "A PettingZoo env's step must return five dicts by agent: "
                "(observations, rewards, terminations, truncations, infos)."
            )
        observations, rewards, terminations, truncations, infos = result
        acted, remaining = self._alive, set(self._env.agents)
        terminated, truncated = (
            {agent for agent, flag in flags.items() if flag} for flags in (terminations, truncations)
        )
        terminated |= acted - remaining - truncated  # Gone for no stated reason.
        self._alive = remaining - terminated - truncated
        outcome = self._record(observations, infos or {}, terminated, truncated, acted)
        return outcome | {(group.name, "reward"): group.rewards(rewards) for group in self.groups}

    def _record(
        self, observations: Any, infos: Any, terminated: set, truncated: set, acted: Any = ()
    ) -> Record:
        alive, agents = self._alive, self._env.possible_agents
        for agent in alive.union(acted):
            if agent not in agents:
                raise EnvOutputError(f"{agent!r} is in env.agents, but not in env.possible_agents.")
            if agent not in observations and agent not in terminated:
                raise EnvOutputError(f"The env gave {agent!r} no observation, though it has not terminated.")
        ended = (terminated | truncated).intersection(acted)
        over = not alive or bool(ended and self.done_on_any)
        if not (self.use_mask or over or len(alive) == len(agents)):
            absent = [agent for agent in agents if agent not in alive]
            raise UsageError(f"{absent} are dead or have not yet joined. To allow that, pass use_mask=True.")
        # Where the last agents end in different ways, the episode as a whole was cut short.
        stopped = bool(ended & terminated) if self.done_on_any else ended <= terminated
        flags = (over, over and stopped, over and bool(ended & truncated))
        record: Record = {name: np.array([[flag]]) for name, flag in zip(FLAGS, flags, strict=True)}
        for group in self.groups:
            record |= group.observe(observations, infos)
            stops, cuts, acts = group.marks(terminated), group.marks(truncated), group.marks(alive)
            if len(alive) < len(agents):  # As in TorchRL, an agent that took no part has every flag.
                away = ~(acts | group.marks(acted))
                stops, cuts = stops | away, cuts | away
            for name, flag in zip(FLAGS, (stops | cuts, stops, cuts), strict=True):
                record[group.name, name] = flag[..., None]
            if self.use_mask:
                record[group.name, "mask"] = acts
            if group.masked:  # A policy also chooses for the absent, so something must be legal.
                legal = record[group.name, MASK]
                legal[stops | ~(acts | legal.any(-1))] = True
        if self._state_keys:
            state = self._states.encode([self._env.state()])
            record |= {path: state[key] for key, path in self._state_keys.items()}
        self._latest = record
        return dict(record)

    def _generators(self) -> dict[str, Any]:
        own = vars(self._env.unwrapped).items()
        return {name: snapshot.freeze(value) for name, value in own if isinstance(value, _GENERATORS)}

    def _offered(self) -> list[Any] | None:
        base = self._env.unwrapped
        return lasting_state.offered(base) if lasting_state.offers_state(base) else None

    def _restore(self, generators: Mapping[str, Any], offered: list[Any] | None) -> None:
        base = self._env.unwrapped
        if offered and lasting_state.offers_state(base):
            base.load_state_dict(snapshot.thaw(offered))
        for name, frozen in generators.items():
            setattr(base, name, snapshot.thaw(frozen, getattr(base, name, None)))

    def _save_state(self) -> dict[str, Any]:
        saved: dict[str, Any] = {"now": self._generators(), "reached": snapshot.freeze_record(self._latest)}
        saved |= {"offered now": self._offered(), "lasting": lasting_state.save(self._env.unwrapped)}
        arguments, opaque = snapshot.freeze_attributes(self._start["arguments"])
        if self._latest and not opaque and len(self._log) < _LONGEST_REPLAY:
            keys = self.action_keys if self._log else []
            actions = {key: np.stack([taken[key] for taken in self._log]) for key in keys}
            saved |= self._start | {"arguments": arguments, "actions": snapshot.freeze_record(actions)}
        return saved

    def _load_state(self, state: Mapping[str, Any]) -> bool:
        """Replay the running episode; False when it does not arrive at the saved step."""
        if "actions" in state:
            self._restore(state["generators"], state.get("offered"))
            arguments = {name: snapshot.thaw(frozen) for name, frozen in state["arguments"].items()}
            self._reset_rows(np.ones(1, bool), {}, **arguments)
            actions = snapshot.thaw_record(state["actions"])
            for taken in zip(*actions.values(), strict=True):
                if self._alive:
                    self._step_rows(dict(zip(actions, taken, strict=True)))
        self._restore(state["now"], state.get("offered now"))
        reached = snapshot.thaw_record(state["reached"]).items()
        restored = all(
            np.array_equal(self._latest.get(key, ()), array, equal_nan=True) for key, array in reached
        )
        if restored and "lasting" in state:
            lasting_state.warn_of_loss(lasting_state.load(self._env.unwrapped, state["lasting"]))
        return restored

    def _change(self, change: Any) -> list[Any]:
        return [change(self._env.unwrapped)]

    def _simulators(self) -> list[Any]:
        return [self._env.unwrapped]

    def close(self) -> None:
        self._env.close()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or "_env" not in vars(self):
            raise AttributeError(name)
        return getattr(self._env, name)


def as_parallel(env: Any) -> Any:
    pettingzoo = import_extra("pettingzoo", "multiagent")
    if isinstance(env, pettingzoo.AECEnv):
        if not env.metadata.get("is_parallelizable"):
            raise UsageError(
                f"In {env} the agents take turns. canter needs a parallel env, where all act at once."
            )
        env = pettingzoo.utils.aec_to_parallel(env)
    if not isinstance(env, pettingzoo.ParallelEnv):
        raise UsageError(f"Expected a PettingZoo parallel env, not a {type(env).__name__}.")
    if not getattr(env, "possible_agents", None):
        raise UsageError(f"{type(env).__name__} must list every agent that may appear in possible_agents.")
    return env


def _state_space(env: Any) -> spaces.Space:
    try:
        state = env.state()
    except NotImplementedError:
        raise UsageError(f"{type(env.unwrapped).__name__} has no state(). Pass return_state=False.") from None
    declared = getattr(env, "state_space", None)
    return spaces.Box(-np.inf, np.inf, np.shape(state)) if declared is None else declared
