"""Builds an algorithm without a run folder."""

import contextlib

from canter.runs.catalogue import algorithm_class, algorithm_name
from canter.runs.launch import _built
from canter.runs.loading import agent_class
from canter.runs.planning import plan_run
from canter.runs.readers import reader_for
from canter.sources.reader import READER


@contextlib.contextmanager
def built(algorithm, env, **settings):
    """On the torch backend unless another is named, since most tests of the parts need no capture."""
    name, settings = algorithm_name(algorithm), {"preset": False, "backend": "torch", "threads": 1} | settings
    kind = algorithm_class(name)
    source = agent_class(kind)._opener(env, settings | {READER: reader_for(kind, None)})
    with _built(plan_run(name, source, settings)[0], source, None, fresh=True) as made:
        yield made


def run_to(algorithm, frames):
    """The figures of each batch."""
    figures = []
    while algorithm.experience.frames < frames:
        figures.append(algorithm.advance())
    return figures
