"""Collectors, which iterate over batches of steps."""

from canter.collectors.single import Collector

__all__ = ["Collector"]
