"""The guard for a loop that it is told nothing about."""

from sapwood.integrations.watch.session import Watch, watch

__all__ = ["Watch", "watch"]
