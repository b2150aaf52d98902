"""The guard for a loop that it is told nothing about."""

from sapwood.watching.session import Watch, watch

__all__ = ["Watch", "watch"]
