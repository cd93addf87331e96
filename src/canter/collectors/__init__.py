"""Collectors, which iterate over batches of steps."""

from canter.collectors.multi import AsyncCollector, MultiAsyncCollector, MultiSyncCollector
from canter.collectors.remote import RayCollector
from canter.collectors.single import Collector

__all__ = ["AsyncCollector", "Collector", "MultiAsyncCollector", "MultiSyncCollector", "RayCollector"]
