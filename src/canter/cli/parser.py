"""The command line. It loads no algorithm, so that `canter --help` is quick."""

import argparse
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from canter.algorithms import _AUTO, _BUILT_IN
from canter.core.errors import UsageError, suggest
from canter.core.options import Option
from canter.core.version import __version__

_ENV_HELP = (
    "a Gymnasium id, gym:ID, dm_control:DOMAIN/TASK, minari:ID, pettingzoo:ID or module:callable; "
    "a .csv, .tsv, .parquet or .npz file of steps; "
    "for alphazero tic_tac_toe, connect_four or openspiel:NAME; for grpo a .jsonl file of prompts"
)
_RUN_HELP = "a folder that `canter train` wrote"
# These commands take any setting as a flag, after these two words.
_WITH_SETTINGS = {"train": "ALGO ENV", "tune": "ALGO ENV", "import": "MODEL.zip ENV"}
# Of any other flag, the last one counts.
_ADDING_UP = "env_args", "eval_env_args", "columns", "wrappers", "track"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`.")


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    """The command and its options. For `train`, `tune` and `import`, `settings` maps each further flag to its words."""
    parser = _Parser(
        prog="canter",
        description="Fast, small reinforcement learning.",
        epilog="Start with: canter train auto CartPole-v1",
    )
    parser.add_argument("--version", action="version", version=f"canter {__version__}")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    _add_commands(subparsers)
    name, *rest = arguments or ["--help"]
    if not name.startswith("-") and name not in subparsers.choices:
        raise UsageError(
            f"There is no command {name!r}.{suggest(name, subparsers.choices)} See `canter --help`."
        )
    if (
        name == "train"
        and rest[:1]
        and (rest[0] in (_AUTO, *_BUILT_IN) or ":" in rest[0])
        and {"-h", "--help"} & set(rest)
    ):
        return parser.parse_args(["list", rest[0]])
    if name not in _WITH_SETTINGS:
        options, further = parser.parse_known_args([name, *map(_with_dashes, rest)])
        if further:
            remedy = " A run's other settings are in its config.toml, which you may edit." * (
                name == "resume"
            )
            raise UsageError(f"{name} does not take {' '.join(further)}.{remedy} See `canter {name} --help`.")
        return options
    if not {"-h", "--help"} & set(rest) and any(word.startswith("--") for word in rest[:2]):
        first = "model" if name == "import" else "algorithm"
        raise UsageError(f"Name the {first} and the env first: canter {name} {_WITH_SETTINGS[name]} [flags].")
    options, further = parser.parse_known_args(arguments)
    if files := getattr(options, "config", None):
        if len(files) > 1:
            raise UsageError("--config takes one file. Join them, or give the further settings as flags.")
        options.config = files[0]
    options.settings = _group_by_flag(further)
    return options


def _add_commands(subparsers: Any) -> None:
    def command(name: str, summary: str, **options: Any) -> Any:
        return subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False, **options)

    def add_json(parser: Any) -> None:
        parser.add_argument(
            "--json", action="store_true", dest="as_json", help="print the result as one JSON object"
        )

    def add_best(parser: Any) -> None:
        parser.add_argument(
            "--best", action="store_true", help="take the best evaluated policy, not the last"
        )

    def training_command(name: str, summary: str, folder: str) -> Any:
        parser = command(name, summary, epilog="Every setting is a flag too: `canter list ALGO` shows them.")
        algorithms = f"{', '.join([_AUTO, *_BUILT_IN])}, or your own as module:Class"
        parser.add_argument("algorithm", metavar="ALGO", help=algorithms)
        parser.add_argument("env", metavar="ENV", help=_ENV_HELP)
        parser.add_argument("--out", metavar="DIR", help=f"{folder}; by default a new one under runs/")
        parser.add_argument(
            "--config", action="append", metavar="FILE.toml", help="settings, which flags override"
        )
        add_json(parser)
        return parser

    train = training_command("train", "train an agent", "the run's folder")
    train.add_argument(
        "--seeds", nargs="+", action="extend", metavar="N", help="train once for each seed, into DIR/seed-N"
    )

    tune = training_command(
        "tune", "search for better settings", "the study's folder, to begin or to take up"
    )
    tune.add_argument("--trials", metavar="N", help="how many to have in all; 100 unless --minutes is given")
    tune.add_argument("--minutes", metavar="M", help="begin no trial once the study has lasted so long")
    tune.add_argument(
        "--space", metavar="FILE.toml", help="what to search; by default the algorithm's own space"
    )
    tune.add_argument(
        "--jobs", metavar="N", help="trials at once, each with one thread; default 1, or 2 with --ray"
    )
    tune.add_argument("--ray", metavar="ADDRESS", help="run them in Ray actors: local, auto or HOST:PORT")

    resume = command("resume", "go on from a run's last checkpoint")
    resume.add_argument("run", metavar="RUN", help=_RUN_HELP)
    resume.add_argument(
        "--frames", "--updates", metavar="TOTAL", help="a new total of frames, or of what else the run counts"
    )
    resume.add_argument("--minutes", metavar="TOTAL", help="a new total by the clock")
    add_json(resume)

    evaluate = command("eval", "score a run's policy")
    evaluate.add_argument("run", metavar="RUN", help=f"{_RUN_HELP}, or a folder of seeds")
    evaluate.add_argument("--stochastic", action="store_true", help="draw actions as in training")
    evaluate.add_argument("--episodes", type=_count("episodes"), default=100, metavar="N", help="default 100")
    evaluate.add_argument("--seed", type=_count("seed"), default=0, metavar="N", help="default 0")
    evaluate.add_argument(
        "--env", metavar="ENV", help="another env with the same spaces; for grpo, other prompts"
    )
    evaluate.add_argument(
        "--env-args",
        nargs="+",
        action="extend",
        metavar="KEY=VALUE",
        help="arguments for the env, over the run's",
    )
    evaluate.add_argument(
        "--wrappers",
        nargs="+",
        action="extend",
        metavar="NAME",
        help="the env's wrappers, in place of the run's",
    )
    evaluate.add_argument("--video", metavar="FILE", help="film the first episode, as .mp4 or .gif")
    evaluate.add_argument("--record", metavar="ID", help="write the episodes as a new Minari dataset")
    add_best(evaluate)
    add_json(evaluate)

    compare = command(
        "compare", "print the final returns of runs; those that differ only in seed form one line"
    )
    compare.add_argument("runs", nargs="+", metavar="RUN", help="a run, or a folder of runs")
    add_json(compare)

    plot = command("plot", "draw the learning curves of runs; those that differ only in seed form one")
    plot.add_argument("runs", nargs="+", metavar="RUN", help="a run, or a folder of runs")
    plot.add_argument("--out", default="curves.png", metavar="FILE", help=".png or .svg; default curves.png")
    plot.add_argument("--x", default="frames", choices=["frames", "seconds"], help="default frames")
    plot.add_argument("--metric", metavar="NAME", help="a figure of metrics.jsonl; by default the return")

    export = command("export", "write a run's policy as a file that runs without canter")
    export.add_argument("run", metavar="RUN", help=_RUN_HELP)
    export.add_argument("file", metavar="FILE", help=".onnx, or .pt2 for torch.export.load")
    add_best(export)

    importing = command(
        "import",
        "turn a Stable-Baselines3 model into a run",
        epilog="Settings such as --env-args are flags too.",
    )
    importing.add_argument("model", metavar="MODEL.zip", help="what model.save wrote")
    importing.add_argument("env", metavar="ENV", help="the env that it was trained on")
    importing.add_argument("--out", required=True, metavar="RUN", help="the new run's folder")
    importing.add_argument(
        "--statistics", metavar="FILE.npz", help="the mean and var of any VecNormalize, or none"
    )

    play = command("play", "play a board game against a run's agent")
    play.add_argument("run", metavar="RUN", help="a folder that `canter train alphazero` wrote")
    play.add_argument(
        "--simulations",
        type=_count("simulations"),
        default=200,
        metavar="N",
        help="for each move; default 200",
    )
    play.add_argument("--second", action="store_true", help="let the agent begin")
    add_best(play)

    check = command("check", "step an env at random, and hold what it gives to its spaces")
    check.add_argument("env", metavar="ENV", help=_ENV_HELP)
    check.add_argument(
        "--env-args", nargs="+", action="extend", default=[], metavar="KEY=VALUE", help="the env's arguments"
    )
    check.add_argument(
        "--columns", nargs="+", action="extend", default=[], metavar="ROLE=NAME", help="those of a table"
    )

    listing = command("list", "show the algorithms, or the settings of one")
    listing.add_argument("algorithm", metavar="ALGO", nargs="?")


def _count(name: str) -> Callable[[str], int]:
    """Reads a whole number as a setting is read, so that 1e3 is one too."""

    def whole_number(text: str) -> int:
        return Option(name, int, None, "", {}).read(text)

    whole_number.__name__ = "whole number"  # argparse says "invalid NAME value".
    return whole_number


def _with_dashes(word: str) -> str:
    name, equals, value = word.partition("=")
    return name.replace("_", "-") + equals + value if word.startswith("--") else word


def _group_by_flag(words: Sequence[str]) -> dict[str, list[str]]:
    """Which flags exist depends on the algorithm, so their values are read later, as a config file's are."""
    groups: dict[str, list[str]] = {}
    values = None
    for word in words:
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            name = name.replace("-", "_")
            values = groups[name] = groups.get(name, []) if name in _ADDING_UP else []
            values += [value] * bool(equals)
        elif values is None:
            raise UsageError(f"{word!r} belongs to no flag. Write settings as --name VALUE.")
        else:
            values.append(word)
    return groups
