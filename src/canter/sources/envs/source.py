"""From the ENV of a command to the envs that a run trains on and is evaluated in."""

import contextlib
import copy
import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import gymnasium

from canter.core.errors import UsageError
from canter.core.process_streams import private_streams
from canter.core.ranks import rank_count
from canter.envs import EnvBase, ParallelEnv, SerialEnv
from canter.envs.adapters.tensor_env import device_of
from canter.envs.kernel.batch import KernelBatch
from canter.sources.base import Needs, Source
from canter.sources.envs import habits, kernels
from canter.sources.envs.adoption import adopt, interface_of, on_host
from canter.sources.envs.evaluation import evaluation, require_same_interface
from canter.sources.envs.masking import MaskWatcher
from canter.sources.instances import Maker, require_room_to_evaluate, same_directory
from canter.sources.machine import needs_of_envs
from canter.sources.reader import JOINT, Reader
from canter.sources.trial import Trial
from canter.sources.user_code import users_code
from canter.sources.wrappers import Wrapper
from canter.training.experience.envs import Envs
from canter.training.hindsight import Goals
from canter.training.networks.layers import takes_entries
from canter.training.spaces.description import describe
from canter.training.spaces.interface import Interface

_ENTITIES_IN_A_TRIAL = 1024
_LEAST_CAPACITY, _SPARE_CAPACITY = 32, 4  # Room for entities, and as a multiple of the most that were seen.


class EnvSource(Source):
    """Makes batches of one kind of env from `maker(**env_args)`.

    A maker that has a `num_envs` parameter is asked for a whole batch. Any other is called for each env.

    Attributes:
        time_limit: the most steps that the env says an episode has, or 0.
        device: where the env takes and gives tensors, if it does.
        normalizes_itself: whether each new env must gather statistics before its observations mean anything.
    """

    offline = False  # Whether its experience is a dataset.
    normalizes_itself = False
    device: Any = None
    wrappers: Sequence[Wrapper] = ()
    _judge: "EnvSource | None" = None  # The envs in which it evaluates, if those are others.
    _exact_rewards = False
    _is_familiar = False  # Then it needs no trial.
    _is_kernel, _python_wrapper = False, None

    def __init__(
        self,
        name: str,
        maker: Callable[..., Any],
        env_args: Mapping[str, Any],
        use_mask: bool,
        reader: Reader = JOINT,
        wrappers: Sequence[Wrapper] = (),
    ) -> None:
        self.name, self.env_args, self.wrappers = name, dict(env_args), wrappers
        self._maker = Maker(maker, env_args, wrappers)
        self._making = f"Making {name}" + " with these --env-args" * bool(env_args)
        self._sizes_itself = _takes(maker, "num_envs") and "num_envs" not in env_args
        self._one: dict[str, Any] = {"num_envs": 1} if self._sizes_itself else {}
        with private_streams(0), same_directory(), contextlib.ExitStack() as stack:
            with users_code(self._making):
                made = self._maker(**self._one)
                stack.callback(lambda: getattr(made, "close", bool)())
                self.device, made = device_of(made), on_host(made)
                self.interface = reader.read(interface_of(made, use_mask, reader))
                self.time_limit, self.normalizes_itself = (
                    habits.time_limit(made),
                    habits.normalizes_itself(made),
                )
                if kernels.holds_kernel(made):
                    self._is_kernel, self._python_wrapper = True, kernels.python_wrapper(made)
                roomy = replace(self.interface, capacity=max(self.interface.capacity, _ENTITIES_IN_A_TRIAL))
                lacks_mask = use_mask and not self.interface.mask_key and reader.earlier is None
                is_watched = lacks_mask and isinstance(made, gymnasium.Env)
                made = adopt(MaskWatcher(made) if is_watched else made, roomy)
            self.rows_per_env = made._batch_rows
            self.title = getattr(
                getattr(made, "spec", None), "id", type(getattr(made, "unwrapped", made)).__name__
            )
            self._try_out(made, roomy, reader)

    def _try_out(self, env: EnvBase, roomy: Interface, reader: Reader) -> None:
        """Take the env's first steps, to find its faults, its scales and how many entities it shows."""
        starts, interface = reader.purpose == "start", self.interface
        if self._is_familiar or not (starts or (reader.purpose == "evaluate" and interface.sequences)):
            return
        (trial := Trial(env, {(): roomy})).before_training(self.name, warns=starts)
        if reader.earlier is None:
            interface = interface.scaled_by(trial.largest)
        if interface.sequences and not (starts and reader.max_entities):
            capacity = max(interface.capacity, _LEAST_CAPACITY, _SPARE_CAPACITY * trial.longest)
            interface = replace(interface, capacity=capacity)
        self.interface = interface

    @property
    def preset_name(self) -> str:
        return self.name.removeprefix("gym:")

    def defaults(self, kind: Any) -> dict[str, Any]:
        defaults = kind.defaults_for(self.interface)
        if self.device is None:
            return defaults
        sized = {} if self._sizes_itself else {"num_envs": self.rows_per_env}
        device = self.device.type if rank_count() > 1 else str(self.device)  # Each rank takes its own.
        return defaults | {"device": device} | sized

    def wants_gpu(self, settings: Any) -> bool:
        return self.interface.has_images or bool(settings.network)

    def fitted(self, settings: Any) -> Any:
        if settings.max_entities and not self.interface.sequences:
            raise UsageError(f"--max-entities is for a Sequence space, and {self.name} observes none.")
        if settings.frame_stack > 1 and (self.interface.atari or getattr(settings, "recurrent", False)):
            cause = "an Atari game's frames are stacked" if self.interface.atari else "--recurrent remembers"
            raise UsageError(f"Leave out --frame-stack, since {cause} already.")
        return settings

    def fit_to_network(self, network: Any) -> None:
        if takes_entries(network, self.interface):
            self.interface = replace(self.interface, by_key=True)
            if self._judge:
                self._judge.interface = replace(self._judge.interface, by_key=True)

    def evaluate_in(self, other: "EnvSource") -> None:
        try:
            require_same_interface(self.interface, other)
        except UsageError as error:
            raise UsageError(f"The env to evaluate in must have the spaces of ENV. {error}") from None
        self._judge = other

    def reading(self) -> list[str]:
        return [f"The agent {describe(self.interface)}."]

    def needs(self, settings: Any) -> Needs:
        interface = self.interface
        widths = [interface.features.vector_size, *settings.hidden, interface.actions.size]
        threads, memory = needs_of_envs(settings, widths, interface.has_images, self._objects(settings))
        return Needs(threads, [settings._memory_needed(interface), *memory])

    def evaluate(self, policy: Any, episodes: int, seed: int, explore: bool = False) -> dict[str, Any]:
        return evaluation(policy, self.real_env(), episodes, seed, explore)

    def real_env(self) -> "EnvSource":
        """The source of the envs in which it evaluates."""
        return self._judge or self

    def with_exact_rewards(self) -> "EnvSource":
        """The same envs, but a Gymnasium env's rewards are not rounded to float32."""
        exact = copy.copy(self)
        exact._exact_rewards = True
        return exact

    def make_raw(self, **env_args: Any) -> Any:
        """One env just as the maker gives it."""
        return self._maker(**env_args, **self._one)

    def _objects(self, settings: Any) -> int:
        """How many Python envs the training envs weigh as much as, at the very least."""
        return 0 if self.offline or self._sizes_itself else settings.num_envs // self.rows_per_env

    def make_experience(self, settings: Any) -> Any:
        envs = Envs(batch := self.make_training_batch(settings), self.interface, settings)
        return self.with_goals(envs, settings, batch)

    def with_goals(self, envs: Envs, settings: Any, batch: EnvBase | None = None) -> Envs:
        """With `--her`, `envs` get the rules of their `batch`'s first env, or of a spare one if that is elsewhere."""
        if not getattr(settings, "her", False):
            return envs
        try:
            if settings.workers or batch is None:
                with private_streams(), users_code(self._making):
                    envs._spare = self.make_raw()
                    envs._spare.reset()
            envs._goals = Goals(habits.parts_of(envs._spare or batch), self.interface)
        except BaseException:
            envs._close()
            raise
        return envs

    def note(self, settings: Any) -> str | None:
        in_workers = settings.workers and not settings.ray  # An actor compiles its own envs.
        if self._is_kernel and (cause := self._python_wrapper or ("--workers" if in_workers else "")):
            return f"{self.name} runs as plain Python, because of {cause}. Without that it would be compiled."
        return None

    @property
    def is_compiled(self) -> bool:
        """Whether it trains as a `KernelEnv`, unless workers are asked for."""
        return self._is_familiar or (self._is_kernel and not self._python_wrapper)

    def compiled_batch(self, rows: int) -> EnvBase | None:
        if not self.is_compiled:
            return None
        with users_code(self._making):
            return KernelBatch([kernels.bare_kernel(self.make_raw()) for _ in range(rows)])

    def make_training_batch(self, settings: Any) -> EnvBase:
        if not settings.workers and (compiled := self.compiled_batch(settings.num_envs)):
            return compiled
        try:
            batch = self.make_batch(settings.num_envs, settings.workers)
        except UsageError as error:
            if settings.num_envs <= self.rows_per_env:
                raise
            raise UsageError(
                f"{error} If only one env can be open in a process, use --num-envs {self.rows_per_env}."
            ) from error
        require_room_to_evaluate(self.real_env().make_batch, batch, settings)
        return batch

    def make_batch(self, rows: int, workers: int = 0) -> EnvBase:
        """At least `rows` of the real env."""
        make_env = functools.partial(
            _make_one, self._making, self._maker, self.interface, self._exact_rewards
        )
        count = math.ceil(rows / self.rows_per_env)
        if self._sizes_itself:
            count = max(workers, 1)
            make_env = functools.partial(make_env, num_envs=math.ceil(rows / count))
        if workers:
            return ParallelEnv(count, make_env, num_processes=min(workers, count))
        return make_env() if self._sizes_itself else SerialEnv(count, make_env)


def _make_one(making: str, maker: Maker, interface: Interface, exact_rewards: bool, **size: int) -> EnvBase:
    with users_code(making):
        return adopt(maker(**size), interface, exact_rewards)


def _takes(function: Callable[..., Any], parameter: str) -> bool:
    try:
        return parameter in inspect.signature(function).parameters
    except (TypeError, ValueError):
        return False
