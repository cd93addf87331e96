"""Every transform, in every place: alone, inside and outside a batch, on stored data, and beside TorchRL's."""

import io
import itertools
import pickle
import random
from typing import NamedTuple

import pytest
import torch

from canter import envs
from canter.core.errors import UsageError
from canter.envs import Compose, SerialEnv, TransformedEnv, transforms
from tests.envs.transforms.scenes import assert_specs_hold, fixed_policy, parts, run, scene
from tests.toy_envs import assert_same

VECTOR = torch.tensor([0.5, 2.0, 3.0])


class Case(NamedTuple):
    make: object  # From a library's `envs` module and a function that spells keys, to a transform.
    stored: str = "same"  # Or "root" where keys cannot be listed under `next`, or "refused".
    policy: object = None
    oracle: bool = True
    action_dtype: torch.dtype = torch.float32


def image_chain(lib, k, *more):
    return lib.Compose(lib.ToTensorImage(in_keys=k("pixels")), *more)


def doubling(lib, k):
    class Double(lib.Transform):
        def _apply_transform(self, value):
            return 2 * value

    return Double(k("precise"), k("precise"))


CASES = {
    "norm": Case(lambda lib, k: lib.ObservationNorm(1.0, VECTOR, k("observation"))),
    "norm, standard": Case(
        lambda lib, k: lib.ObservationNorm(VECTOR, 0.3, k("observation"), k("normal"), standard_normal=True)
    ),
    "norm of other dtypes": Case(
        lambda lib, k: lib.ObservationNorm(0.1, 3.0, k("precise", "pixels", "scalar"))
    ),
    "norm, nested": Case(lambda lib, k: lib.ObservationNorm(0.1, 3.0, k(("arm", "angle")))),
    "norm, negative": Case(lambda lib, k: lib.ObservationNorm(0.1, -3.0, k("observation")), oracle=False),
    "norm of actions": Case(lambda lib, k: lib.ObservationNorm(0.1, 2.0, [], [], ["action"]), "inverse"),
    "reward scaling": Case(lambda lib, k: lib.RewardScaling(1.0, 0.3)),
    "reward scaling, standard": Case(lambda lib, k: lib.RewardScaling(1.0, 0.3, standard_normal=True)),
    "reward clipping": Case(lambda lib, k: lib.RewardClipping(-1.0, 0.5)),
    "reward clipping, aside": Case(
        lambda lib, k: lib.RewardClipping(-1.0, 0.5, out_keys=["clipped"]), oracle=False
    ),
    "reward clipping, open": Case(lambda lib, k: lib.RewardClipping(clamp_max=0.5), oracle=False),
    "clip": Case(lambda lib, k: lib.ClipTransform(k("observation", "precise"), low=-0.5, high=1.5)),
    "sign": Case(lambda lib, k: lib.SignTransform(k("observation"), k("signs"))),
    "unsqueeze": Case(lambda lib, k: lib.UnsqueezeTransform(-2, in_keys=k("observation"))),
    "exclude": Case(lambda lib, k: lib.ExcludeTransform(*k("level", "arm")), oracle=False),
    "frames": Case(lambda lib, k: lib.CatFrames(3, -1, k("observation", ("arm", "angle")))),
    "one frame": Case(lambda lib, k: lib.CatFrames(1, -1, k("observation"))),
    "frames, padded": Case(lambda lib, k: lib.CatFrames(4, -1, k("observation"), k("stack"), "constant", 7)),
    "frames, inner dim": Case(lambda lib, k: lib.CatFrames(2, -2, k("pixels"), padding="constant")),
    "cat": Case(lambda lib, k: lib.CatTensors(["observation", "level", ("arm", "angle")]), "root"),
    "cat, unsorted": Case(
        lambda lib, k: lib.CatTensors(["precise", "observation"], "both", del_keys=False, sort=False), "root"
    ),
    "cat a scalar": Case(
        lambda lib, k: lib.CatTensors(["scalar", "observation"], unsqueeze_if_oor=True), "root"
    ),
    "floats": Case(lambda lib, k: lib.DoubleToFloat()),
    "floats, by key": Case(lambda lib, k: lib.DoubleToFloat(k("precise"), k("rough"))),
    "float actions": Case(lambda lib, k: lib.DoubleToFloat(), "inverse", action_dtype=torch.float64),
    "rename": Case(lambda lib, k: lib.RenameTransform(k("observation", "level"), k(("arm", "x"), "floor"))),
    "rename a group": Case(lambda lib, k: lib.RenameTransform(k("arm"), k("leg")), oracle=False),
    "rename the reward": Case(lambda lib, k: lib.RenameTransform(["reward"], ["pay"])),
    "swap": Case(
        lambda lib, k: lib.RenameTransform(k("level", "scalar"), k("scalar", "level")), oracle=False
    ),
    "copy": Case(lambda lib, k: lib.RenameTransform(k("observation"), k("twin"), create_copy=True)),
    "rename the action": Case(
        lambda lib, k: lib.RenameTransform([], [], ["action"], ["push"]), "inverse", fixed_policy(key="push")
    ),
    "discrete": Case(lambda lib, k: lib.ActionDiscretizer(4), "refused", fixed_policy([3, 1])),
    "discrete, low": Case(
        lambda lib, k: lib.ActionDiscretizer(
            torch.tensor([4, 2]), sampling=lib.ActionDiscretizer.SamplingStrategy.LOW
        ),
        "refused",
        fixed_policy([3, 1]),
    ),
    "discrete, high one-hot": Case(
        lambda lib, k: lib.ActionDiscretizer(
            2, sampling=lib.ActionDiscretizer.SamplingStrategy.HIGH, categorical=False
        ),
        "refused",
        fixed_policy([False, True, True, False]),
    ),
    "image": Case(image_chain),
    "image, undivided": Case(
        lambda lib, k: lib.ToTensorImage(False, dtype=torch.float64, in_keys=k("pixels"))
    ),
    "gray": Case(lambda lib, k: image_chain(lib, k, lib.GrayScale(k("pixels"), k("gray")))),
    "resize bytes": Case(lambda lib, k: lib.Resize(4, 5, "bicubic", k("pixels")), oracle=False),
    "atari": Case(
        lambda lib, k: image_chain(
            lib,
            k,
            lib.Resize(5, 4, in_keys=k("pixels")),
            lib.GrayScale(k("pixels")),
            lib.CatFrames(4, -3, k("pixels")),
        ),
        oracle=False,  # TorchRL's Resize needs torchvision.
    ),
    "steps": Case(lambda lib, k: lib.StepCounter(2), "refused"),
    "sum": Case(lambda lib, k: lib.RewardSum(), "refused"),
    "init": Case(lambda lib, k: lib.InitTracker(), "refused"),
    "primer": Case(
        lambda lib, k: lib.TensorDictPrimer(memory=parts(lib.__name__.split(".")[0])[1].Unbounded((2,))),
        "refused",
    ),
    "a user's": Case(doubling, oracle=False),  # TorchRL leaves its first observation alone.
}
every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def plain(*keys):
    return list(keys)


def with_next(*keys):
    return [*keys, *(("next", key) for key in keys)]


def transformed(case, length=3, library="canter", spell=plain):
    lib = parts(library)[0]
    return lib.TransformedEnv(scene(length, library, case.action_dtype), case.make(lib, spell))


def batch(case, lengths):
    return SerialEnv(len(lengths), [lambda n=n: scene(n, action_dtype=case.action_dtype) for n in lengths])


def test_every_transform_has_a_case():
    made = [case.make(envs, plain) for case in CASES.values()]
    covered = {type(part).__name__ for transform in made for part in transform.modules()}
    tested_apart = {
        "ActionMask",
        "ArrayTransform",
        "BatchSizeTransform",
        "EndOfLifeTransform",
        "FrameSkipTransform",
        "NoopResetEnv",
        "Transform",
        "TransformedEnv",
        "VecNorm",
    }
    assert set(transforms.__all__) - covered == tested_apart


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2))])
def test_same_alone_inside_and_outside_a_batch(name, seed):
    case, lengths = CASES[name], random.Random(f"{name} {seed}").sample(range(1, 6), 2 + seed)
    alone = torch.stack([run(transformed(case, length), case.policy, 6) for length in lengths])
    inside = SerialEnv(len(lengths), [lambda n=n: transformed(case, n) for n in lengths])
    outside = TransformedEnv(batch(case, lengths), case.make(envs, plain))
    for env in (inside, outside):
        assert_same(run(env, case.policy, 6), alone)
    assert inside.observation_spec == outside.observation_spec
    assert inside.full_action_spec == outside.full_action_spec


@every_case
def test_specs_describe_the_data_with_two_batch_dimensions_and_with_none(case):
    grid = TransformedEnv(SerialEnv(2, lambda: batch(case, [1, 2])), case.make(envs, plain))
    for env in (transformed(case), grid):
        assert_specs_hold(env, env.rollout(3, break_when_any_done=False))


@every_case
def test_same_on_stored_data_or_refused(case):
    env = TransformedEnv(batch(case, [2, 5]), case.make(envs, with_next))
    live = run(env, case.policy)
    if case.stored == "refused":
        with pytest.raises(UsageError, match="no meaning on stored data"):
            env.transform(live)
    elif case.stored == "inverse":
        action = env.transform.inv(live)["action"][0, 0]
        raw = run(batch(case, [2, 5]), fixed_policy(action))
        assert_same(env.transform(raw)["next"], live["next"])
    else:
        raw = run(batch(case, [2, 5]))
        given, saved = raw.copy(), raw.clone()
        stored = case.make(envs, with_next)(given)
        if case.stored == "root":
            case.make(envs, plain)(stored["next"])
        assert_same(stored, live)
        assert_same(raw, saved)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.stored == "same"])
@pytest.mark.parametrize(
    "device",
    ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))],
)
def test_torch_gives_what_numpy_gives_and_passes_gradients(name, device):
    raw = run(scene())
    raw["pixels"], raw["next", "pixels"] = raw["pixels"].float(), raw["next", "pixels"].float()
    tracked = raw.to(device).apply(lambda value: value.clone().requires_grad_(value.is_floating_point()))
    expected, result = (CASES[name].make(envs, with_next)(data) for data in (raw, tracked))
    assert all(value.requires_grad for value in result.values(True, True) if value.is_floating_point())
    assert_same(result.detach().cpu(), expected, rtol=1e-5, atol=1e-3)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.oracle])
def test_equals_torchrl(name):
    case = CASES[name]
    ours, theirs = (transformed(case, library=library) for library in ("canter", "torchrl"))
    assert_same(run(ours, case.policy), run(theirs, case.policy), rtol=1e-6, atol=1e-6)
    for kind in ("full_observation_spec", "full_action_spec", "full_reward_spec"):
        own, other = (dict(getattr(env, kind).items(True, True)) for env in (ours, theirs))
        assert {key: spec.shape for key, spec in own.items()} == {
            key: spec.shape for key, spec in other.items()
        }


@every_case
def test_a_saved_env_goes_on_exactly(case):
    env, fresh = (TransformedEnv(batch(case, [3, 5]), case.make(envs, plain)) for _ in range(2))
    start = envs.step_mdp(run(env, case.policy, 2)[:, -1], reward_keys=env.reward_keys)
    file = io.BytesIO()
    torch.save(env.state_dict(), file)
    file.seek(0)
    assert fresh.load_state_dict(torch.load(file, weights_only=True))
    options = {"auto_reset": False, "break_when_any_done": False, "tensordict": start}
    assert_same(*(each.rollout(4, case.policy or fixed_policy(), **options) for each in (env, fresh)))


@pytest.mark.parametrize("name", [name for name in CASES if name != "a user's"])
def test_a_pickled_transform_serves_another_env(name):
    env = transformed(CASES[name])
    twin = TransformedEnv(
        scene(action_dtype=CASES[name].action_dtype), pickle.loads(pickle.dumps(env.transform))
    )
    assert_same(run(twin, CASES[name].policy, 4), run(env, CASES[name].policy, 4))


def test_any_two_in_a_chain_keep_true_specs():
    names = ["norm, negative", "norm of other dtypes", "frames", "cat, unsorted", "floats", "sum"]
    for pair in itertools.permutations(names, 2):
        env = TransformedEnv(scene(), Compose(*(CASES[name].make(envs, plain) for name in pair)))
        assert_specs_hold(env, run(env, steps=2))
