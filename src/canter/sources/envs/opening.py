"""Opens what ENV names for an algorithm that acts in one env: envs, a Minari dataset or a table."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from canter.core.errors import UsageError
from canter.sources.base import Env, evaluated_in
from canter.sources.envs.datasets import DatasetSource, Logged
from canter.sources.envs.minari_data import open_minari
from canter.sources.envs.naming import env_source
from canter.sources.envs.source import EnvSource
from canter.sources.reader import Reader, reader_in
from canter.sources.tables.cells import is_table
from canter.sources.tables.steps import LoggedSteps

_OTHER_TABLES = ".xlsx", ".xls", ".ods", ".gz", ".zip", ".txt", ".npy", ".feather", ".h5", ".hdf5", ".pkl"


def open_source(env: Env, settings: Mapping[str, Any]) -> EnvSource:
    if is_table(env):
        return DatasetSource(_open_table(str(env), settings))
    if isinstance(env, str) and env.lower().endswith(_OTHER_TABLES):
        raise UsageError(f"canter reads a table as .csv, .tsv, .parquet or .npz. Save {env} as one of those.")
    if settings.get("columns"):
        raise UsageError(f"--columns is for a .csv, .tsv, .parquet or .npz file, and ENV is {env}.")
    if isinstance(env, str) and env.partition(":")[0] == "minari":
        return DatasetSource(open_minari(env.partition(":")[2], settings))
    use_mask, wrappers = settings.get("action_mask", True), settings.get("wrappers", ())
    source = env_source(env, settings.get("env_args", {}), use_mask, reader_in(settings), wrappers)
    if other := evaluated_in(env, settings):
        reader = Reader("evaluate", earlier=source.interface.to_json())
        source.evaluate_in(env_source(*other, use_mask, reader, wrappers))
    return source


def _open_table(path: str, settings: Mapping[str, Any]) -> Logged:
    named = settings.get("eval_env")
    for_an_env = ("env_args",) if named else ("env_args", "eval_env_args", "wrappers")
    if any(settings.get(name) for name in for_an_env):
        raise UsageError(f"{path} is a table. Name its env with --eval-env, and that one's --eval-env-args.")
    steps, use_mask = LoggedSteps(path, settings.get("columns", {})), settings.get("action_mask", True)
    reader = replace(reader_in(settings), takes_parts=False)
    env = named and env_source(named, settings["eval_env_args"], use_mask, reader, settings["wrappers"])
    interface = env.interface if env else steps.interface(use_mask, reader)
    if use_mask and steps.has_mask and not interface.mask_key:
        cause = f"{env.name} has no mask" if env else "its actions are no choices"
        warnings.warn(f"The action_mask columns of {path} go unused, since {cause}.", stacklevel=2)
    return Logged(
        name=path,
        contents=steps.describe(),
        steps=steps.count,
        interface=interface,
        episodes=steps.episodes,
        env=env or None,
        obstacle="A table names no env.",
        preset_name=env.preset_name if env else path,
        has_rewards=steps.has_rewards,
    )
