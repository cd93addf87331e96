"""The front door: train, resume, load and evaluate."""

from canter.runs.agent import Agent, evaluate, load
from canter.runs.launch import resume, train

__all__ = ["Agent", "evaluate", "load", "resume", "train"]
