"""Makes the run, with the model's own hyperparameters where canter has their like."""

import math
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Dict

from canter.core.errors import UsageError
from canter.core.options import flag, options_of
from canter.core.spaces import walk_space
from canter.runs.agents.base import Agent
from canter.runs.catalogue import algorithm_class
from canter.runs.folder import RunFolder
from canter.runs.importing.archive import Model
from canter.runs.importing.weights import critic_layers, hidden_widths, load_weights
from canter.runs.isolation import isolated_run
from canter.runs.launch import _built, circumstances
from canter.runs.preparing import Location, prepare
from canter.runs.progress import Reporter
from canter.runs.training import Run, Training
from canter.sources.base import Env
from canter.training.spaces.features import OBSERVATION_EPS

_ALIKE = {"gamma": "gamma", "learning_rate": "lr", "max_grad_norm": "max_grad_norm", "n_envs": "num_envs"}
_ON_POLICY = {"n_steps": "rollout_steps", "batch_size": "minibatch_size", "n_epochs": "epochs"}
_ON_POLICY |= {"clip_range": "clip_epsilon", "ent_coef": "entropy_coeff", "vf_coef": "critic_coeff"}
_ON_POLICY |= {name: name for name in ("gae_lambda", "target_kl", "normalize_advantage")}
_OFF_POLICY = {name: name for name in ("batch_size", "buffer_size", "tau", "policy_delay", "target_entropy")}
_OFF_POLICY |= {"n_steps": "n_step", "target_policy_noise": "policy_noise", "target_noise_clip": "noise_clip"}
_OFF_POLICY |= {"exploration_rate": "initial_epsilon", "exploration_final_eps": "final_epsilon"}
_OFF_POLICY |= {"learning_starts": "warmup_frames", "target_update_interval": "target_every"}
_PLAIN = {"lr_schedule": "constant"} | dict.fromkeys(
    ("dueling", "preset", "normalize_rewards", "action_mask"), False
)
_WITHOUT_LIKE = "clip_range_vf", "action_noise", "train_freq"
_OF_THE_NETWORKS = (
    "hidden",
    "activation",
    "dueling",
    "num_critics",
    "normalize_observations",
    "network",
    "recurrent",
)


@isolated_run()
def import_sb3(
    model: Location, env: Env, *, out: Location, statistics: Location | None = None, **settings: Any
) -> Agent:
    """Turn a zip that Stable-Baselines3 saved into a run whose agent acts the same. Nothing is unpickled.

    Args:
        env: the env that it was trained on, as `train` takes it.
        out: the new run's folder.
        statistics: for a model that was trained under VecNormalize, an `.npz` file with the `mean` and the `var` of
            the observations, or "none" if only its rewards were normalised.
        settings: as for `train`, such as `env_args` and `wrappers`. They go over the model's own hyperparameters.
    """
    saved = Model(Path(model).expanduser().absolute())
    for name in (name for name in (*_OF_THE_NETWORKS, "init_from", "config") if name in settings):
        raise UsageError(f"The model decides the networks, so import takes no {flag(name)}.")
    moments, (own, left) = _read_statistics(saved, statistics), _settings_of(saved)
    own["normalize_observations"] = moments is not None
    config, source, given, _, _, ranks = prepare(saved.algorithm, env, None, None, own | settings, out)
    _require_same_spaces(saved, source.interface)  # type: ignore[attr-defined]
    folder, frames = RunFolder(out), int(saved.number("num_timesteps") or 0)
    with _built(config, source, None, fresh=True) as algorithm:
        load_weights(saved, algorithm)
        if moments is not None:
            _take_statistics(algorithm.experience._moments["observation"], moments, frames, statistics)
        # As after --init-from, a warm-up is then the model's own, and not at random.
        config = config.changed(init_from=str(folder.path.absolute()))
        folder.create(config)
        with folder.locked():
            run = Run(config, folder, source, given, ranks)
            (training := Training(algorithm, run, Reporter(False), None, circumstances(config))).save()
    if config.settings.frame_stack > 1:
        message = (
            "VecFrameStack starts an episode with zeros, and canter with copies of its first observation."
        )
        warnings.warn(f"{message} So the first actions of each may differ.", stacklevel=3)
    if left:
        warnings.warn(f"Further training goes on without the model's {', '.join(left)}.", stacklevel=3)
    return training.agent()


def _settings_of(model: Model) -> tuple[dict[str, Any], list[str]]:
    """And the names of what they leave out."""
    options = options_of(algorithm_class(model.algorithm).Settings)
    is_on_policy = model.algorithm in ("ppo", "a2c")
    alike = _ALIKE | (_ON_POLICY if is_on_policy else _OFF_POLICY)
    names = {
        theirs: ours
        for theirs, ours in alike.items()
        if ours in options and model.data.get(theirs) is not None
    }
    settings: dict[str, Any] = {ours: model.number(theirs) for theirs, ours in names.items()}
    hidden, critics_fit = hidden_widths(model)
    left = [theirs for theirs, ours in names.items() if settings[ours] is None]
    left += ["optimiser state", *(name for name in _WITHOUT_LIKE if model.data.get(name))]
    left += [] if is_on_policy else ["gradient_steps", "replay buffer"]
    left += [] if critics_fit else ["critics, which are not as deep as its actor"]

    settings |= _PLAIN | {"hidden": hidden, "activation": model.activation()}
    settings["num_critics"] = len(critic_layers(model))
    settings["her"] = "her_replay_buffer" in str(model.described("replay_buffer_class").get("__module__"))
    if model.algorithm == "ppo":
        batch = settings["rollout_steps"] * settings["num_envs"]
        settings["minibatch_size"] = min(settings["minibatch_size"], batch)
    elif model.algorithm == "dqn":  # Theirs counts frames, of which ours takes four for an update.
        settings["target_every"] = max(settings["target_every"] // 4, 1)
    elif model.log_alpha is not None:
        settings["alpha"] = math.exp(model.log_alpha)
    elif model.algorithm == "sac":
        settings |= {"alpha": model.number("ent_coef"), "fixed_alpha": True}
    elif model.algorithm == "td3":
        settings["target_every"] = settings["policy_delay"]
    return {name: value for name, value in settings.items() if name in options and value is not None}, left


def _require_same_spaces(model: Model, interface: Any) -> None:
    """The sizes are checked as the weights are loaded."""
    entries, observed = (
        str(model.described("observation_space").get("spaces", "")),
        interface.observation_space,
    )
    places = [entries.find(repr(key)) for key in observed] if entries and isinstance(observed, Dict) else []
    if -1 in places or places != sorted(places):
        raise model.refusal(f"it observes {entries}, and this env gives {observed}")
    space = interface.action_space
    kind = str(model.described("action_space").get(":type:", type(space).__name__))
    fits = type(space).__name__ in kind.replace("'", ".").split(".")
    for name in (name for name in ("low", "high", "nvec") if hasattr(space, name)):
        saved, own = model.of_space("action_space", name), np.ravel(getattr(space, name))
        fits &= saved is None or (len(saved) == len(own) and np.allclose(saved, own, 1e-4))
    if not fits or any(np.any(getattr(leaf, "start", 0)) for _, leaf in walk_space(space)):
        raise model.refusal(f"it was trained on other actions than this env's, which are {space}")


def _read_statistics(model: Model, file: Location | None) -> np.ndarray | None:
    if file is None:
        # Only an on-policy model's zip tells. The Zoo keeps the pickled statistics in a folder beside it.
        is_told = model.algorithm in ("ppo", "a2c") and model.data.get("_last_original_obs") is not None
        if is_told or any((model.path.parent / model.path.stem).glob("vecnormalize.pkl")):
            raise model.refusal(
                "it was trained under VecNormalize, whose statistics lie in a pickle of their own. Write them out with "
                "numpy.savez('statistics.npz', mean=venv.obs_rms.mean, var=venv.obs_rms.var), and give "
                "--statistics statistics.npz. If only rewards were normalised, give --statistics none"
            )
    if file is None or str(file).lower() == "none":
        return None
    try:
        with np.load(Path(file).expanduser(), allow_pickle=False) as arrays:
            moments = np.array([arrays["mean"].ravel(), arrays["var"].ravel()], np.float64)
    except (OSError, KeyError, TypeError, ValueError, EOFError):
        moments = np.full((2, 1), np.nan)
    if not (np.isfinite(moments).all() and (moments[1] >= 0).all()):
        raise UsageError(
            f"--statistics must name an .npz file with two arrays of numbers, mean and var: got {file}."
        )
    return moments


def _take_statistics(normalizer: Any, moments: np.ndarray, frames: int, file: Any) -> None:
    if moments.shape[1:] != normalizer.shape:
        raise UsageError(
            f"{file} is for {moments.shape[1]} numbers, and the env observes {normalizer.shape[0]}."
        )
    # VecNormalize adds its epsilon to the variance.
    normalizer.unpack(np.concatenate([[max(frames, 1)], moments[0], moments[1] + OBSERVATION_EPS]))
