"""Each command calls the library and prints. They import it themselves, since that takes seconds."""

import json
import statistics
import sys
import textwrap
import typing
from collections.abc import Mapping
from typing import Any

from canter.algorithms import _ABOUT_AUTO, _AUTO, _BUILT_IN
from canter.cli.results import comparison_lines, evaluation_lines, tuning_lines
from canter.core.errors import UsageError
from canter.core.options import Option, flag, options_of, read_options, read_values
from canter.core.terminal import shell_word


def run_train(algorithm: str, env: str, settings: dict[str, list[str]], as_json: bool, **places: Any) -> None:
    from canter import train

    places["seeds"] = places["seeds"] and " ".join(places["seeds"])
    _print_trained(train(algorithm, env, **places, **_keywords(algorithm, settings)), as_json)


def run_tune(algorithm: str, env: str, settings: dict[str, list[str]], as_json: bool, **options: Any) -> None:
    from canter import tune

    result, text = (
        tune(algorithm, env, **options, **_keywords(algorithm, settings)),
        sys.stderr if as_json else sys.stdout,
    )
    print(*tuning_lines(result), sep="\n", file=text)
    words = map(shell_word, (algorithm, env, "--config", result["config"]))
    print(f"Next: canter train {' '.join(words)}", file=text)
    if as_json:
        print(json.dumps(result))


def run_import(model: str, env: str, settings: dict[str, list[str]], **options: Any) -> None:
    from canter import import_sb3

    agent = import_sb3(model, env, **options, **_keywords(_AUTO, settings))
    print(f"{agent}\nNext: canter eval {shell_word(agent.run)}")


def run_compare(runs: list[str], as_json: bool) -> None:
    from canter import compare

    groups = compare(runs)
    print(json.dumps({"groups": groups}) if as_json else "\n".join(comparison_lines(groups)))


def run_resume(run: str, frames: Any, minutes: Any, as_json: bool) -> None:
    from canter import resume

    _print_trained(resume(run, frames=frames, minutes=minutes), as_json)


def run_eval(run: str, as_json: bool, **options: Any) -> None:
    from canter import evaluate

    result = evaluate(run, **options)
    if options["video"]:
        print(f"Wrote {options['video']}.", file=sys.stderr)
    if options["record"]:
        print(f"Recorded. Next: canter train iql minari:{options['record']}", file=sys.stderr)
    print(json.dumps(result) if as_json else "\n".join(evaluation_lines(result)))


def run_plot(runs: list[str], **options: Any) -> None:
    from canter.runs.reports.plot import plot

    print(f"Wrote {plot(runs, **options)}.")


def run_export(run: str, file: str, best: bool) -> None:
    from canter.runs.reports.export import export

    inputs, outputs = export(run, file, best=best)
    print(f"Wrote {file}.")
    for side, ports in (("input ", inputs), ("output", outputs)):
        for port in ports:
            print(f"  {side} {port}")


def run_play(**options: Any) -> None:
    from canter.cli.play import play

    play(**options)


def run_check(env: str, env_args: list[str], columns: list[str]) -> None:
    from canter.runs.checking import check
    from canter.training import OfflineSettings

    given = {"env_args": env_args, "columns": columns}
    algorithm, lines = check(env, **read_options(OfflineSettings, given, "check"))
    words = [env, *(word for name, own in given.items() if own for word in (flag(name), *own))]
    print(*lines, f"Next: canter train {algorithm} {' '.join(map(shell_word, words))}", sep="\n")


def run_list(algorithm: str | None) -> None:
    if algorithm is None:
        for name, (_, summary) in {_AUTO: ("", _ABOUT_AUTO), **_BUILT_IN}.items():
            print(f"{name:<10} {summary}")
        print("\n`canter list ALGO` shows an algorithm's settings.")
        return
    if algorithm == _AUTO:
        print(f"{_AUTO}: {_ABOUT_AUTO}. It takes the settings of the one that it chooses.")
        print("For most envs that is stride: `canter list stride` shows its settings.")
        return
    from canter.runs.catalogue import algorithm_class
    from canter.runs.config import presets

    kind = algorithm_class(algorithm)
    summary = _BUILT_IN[algorithm][1] if algorithm in _BUILT_IN else (kind.__doc__ or "").partition("\n")[0]
    print(f"{algorithm}: {summary}\n\nSettings, with their plain defaults:")
    for option in options_of(kind.Settings).values():
        choices = (
            f" ({', '.join(typing.get_args(option.type))})"
            if typing.get_origin(option.type) is typing.Literal
            else ""
        )
        usage = f"  {flag(option.name)} {_shown(option.default)}".ljust(33)
        print(
            textwrap.fill(
                option.help + choices or "-", 110, initial_indent=f"{usage} ", subsequent_indent=" " * 34
            )
        )
    print(
        "\nA true or false setting is also --NAME or --no-NAME. An env's spaces and its preset change some defaults."
    )
    print(f"Presets: {', '.join(presets(algorithm)) or 'none'}.")


def _keywords(algorithm: str, settings: Mapping[str, list[str]]) -> dict[str, Any]:
    from canter.runs.catalogue import algorithm_class

    kinds = [algorithm_class(name).Settings for name in (_BUILT_IN if algorithm == _AUTO else [algorithm])]
    options = {name: option for kind in kinds for name, option in options_of(kind).items()}
    values = dict(_flag_value(name, words, options) for name, words in settings.items())
    # What auto's flags may be depends on its choice. An unknown one might be a keyword of `train`.
    unread = {name: values.pop(name) for name in [*values] if algorithm == _AUTO and name in options}
    for name in values.keys() & {"seeds", "config", "out"}:
        raise UsageError(f"{flag(name)} is a flag of `canter train`, and not of this command.")
    return unread | read_values(options, values, algorithm)


def _flag_value(name: str, words: list[str], options: Mapping[str, Option]) -> tuple[str, Any]:
    switch = options.get(name.removeprefix("no_"))
    if switch and switch.type is bool and not words:
        return switch.name, switch.name == name
    if (
        name in options
        and (options[name].type in (str, str | None) or name in ("wrappers", "track"))
        and not words
    ):
        raise UsageError(f"{flag(name)} needs a value.")
    return name, words if name in options and typing.get_origin(options[name].type) is dict else " ".join(
        words
    )


def _shown(value: Any) -> str:
    if isinstance(value, tuple | dict):
        return " ".join(map(str, value))
    return str(value).lower()


def _print_trained(trained: Any, as_json: bool) -> None:
    from canter.core.ranks import joined_ranks
    from canter.runs.catalogue import algorithm_class

    if joined_ranks().rank:
        return
    agents = trained if isinstance(trained, list) else [trained]
    text = sys.stderr if as_json else sys.stdout
    unit = algorithm_class(agents[0].config.algorithm).Experience._unit
    for summary in (agent.summary for agent in agents):
        work = f"{summary['frames']:,} {unit}s in {summary['train_seconds']:,.1f} s"
        score = "no return" if summary["return"] is None else f"return {summary['return']:,.2f}"
        score += f" ({summary['success_rate']:.0%} success)" if "success_rate" in summary else ""
        print(f"{summary['run']}: {score} after {work}.", file=text)
    if isinstance(trained, list):
        runs = [agent.summary for agent in agents]
        totals = {name: sum(run[name] for run in runs) for name in ("frames", "updates", "train_seconds")}
        median = None if summary["return"] is None else statistics.median(run["return"] for run in runs)
        summary = (
            {name: summary[name] for name in ("run", "backend")}
            | totals
            | {"run": str(agents[0].run.parent), "return": median, "runs": runs}
        )
    command = "plot" if isinstance(trained, list) else "play" if unit == "position" else "eval"
    print(f"Next: canter {command} {shell_word(summary['run'])}", file=text)
    if as_json:
        print(json.dumps(summary))
