"""From the arguments of `train` to a run's config and its opened source. Nothing is written yet."""

import dataclasses
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from canter.algorithms import _AUTO
from canter.core.arguments import merged
from canter.core.errors import UsageError
from canter.core.options import read_options
from canter.core.process_streams import private_streams
from canter.core.ranks import Ranks
from canter.runs.agents.base import Agent
from canter.runs.catalogue import algorithm_class, algorithm_name
from canter.runs.choosing import blaming, choose_algorithm, choose_settings, explanation
from canter.runs.config import RunConfig, read_config_file
from canter.runs.folder import RunFolder
from canter.runs.given import Given
from canter.runs.inheriting import inherited_inputs, inherited_settings
from canter.runs.loading import agent_class
from canter.runs.planning import plan_run
from canter.runs.readers import reader_for
from canter.runs.scaling import ranks_for
from canter.sources.base import Env, Source
from canter.sources.reader import READER
from canter.sources.tables.cells import is_table

Location = str | os.PathLike[str]

_log = logging.getLogger(__name__)


class Prepared(NamedTuple):
    config: RunConfig
    source: Source
    given: Given
    named: dict[str, Any]  # The settings that the user chose, in a file or as keywords.
    notes: list[str]
    ranks: Ranks


def prepare(
    algorithm: Any,
    env: Env,
    config: Location | None,
    network: Any,
    keywords: Mapping[str, Any],
    out: Any = None,
) -> Prepared:
    """`out` is refused early if it is taken, since opening the env may take long."""
    for name in (name for name, place in (("out", out), ("config", config)) if place == ""):
        raise UsageError(f"--{name} needs a path: got nothing.")
    if isinstance(keywords.get("init_from"), Agent):
        raise UsageError(
            "init_from= takes a folder: pass agent.run, or one that agent.save(path) has written."
        )
    if isinstance(env, os.PathLike) and is_table(os.fspath(env)):
        env = os.fspath(env)
    given, settings = Given.taken_from(env, network, keywords)
    file = Path(config).expanduser() if config else None
    choice = choose_algorithm(given, settings, file) if algorithm == _AUTO else None
    kind = algorithm_class(algorithm := choice.algorithm if choice else algorithm_name(algorithm))
    with blaming(choice):
        in_file = read_config_file(file, algorithm, env) if file else {}
        named = _over(in_file, read_options(kind.Settings, settings, algorithm), kind.Settings._LENGTHS)
    if given.reward is not None:  # Reading it made text of it.
        named["reward"] = given.reward
    ranks = ranks_for(algorithm, named.get("ray"))
    announce_contacts({name: in_file[name] for name in in_file.keys() - settings.keys()}, config)
    if out is not None:
        ranks.led(RunFolder(out).refuse_if_used)
    reader = ranks.led(reader_for, kind, named.get("init_from"))
    origin = ranks.led(RunFolder(named["init_from"]).read_config) if reader.earlier else None
    with private_streams():
        opened_with = given.in_place(algorithm, kind.Settings(**inherited_inputs(origin, kind) | named))
        source = agent_class(kind)._opener(env, opened_with | {READER: reader})
        inherited = inherited_settings(origin, kind, source)
    chosen = choice and choose_settings(algorithm, source, named)
    planned, notes = ranks.led(plan_run, algorithm, source, named, chosen, inherited)
    objects = given.fingerprints()
    if "env" in objects and source.title:
        objects["title"] = source.title
    if choice:
        objects[_AUTO] = explanation(choice, planned.settings, source)
        notes.insert(0, objects[_AUTO])
    return Prepared(dataclasses.replace(planned, objects=objects), source, given, named, notes, ranks)


def announce_contacts(settings: Mapping[str, Any], file: Any) -> None:
    """Say where a file's settings make us connect to, or download from."""
    if settings.get("ray") not in (None, "local"):
        _log.info("Connecting to the Ray cluster %s, as %s says.", settings["ray"], file)
    if isinstance(model := settings.get("model"), str) and not os.path.isdir(os.path.expanduser(model)):
        _log.info("Fetching the model %s, as %s says.", model, file)
    if settings.get("track"):
        _log.info("Sending settings and metrics to %s, as %s says.", " and ".join(settings["track"]), file)


def _over(in_file: dict[str, Any], keywords: dict[str, Any], lengths: tuple[str, ...]) -> dict[str, Any]:
    if any(keywords.get(name) for name in lengths):
        in_file = {name: value for name, value in in_file.items() if name not in lengths}
    return merged(in_file, keywords)
