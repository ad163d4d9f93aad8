"""The description of this machine, which lessons print beside their timings."""

from shrinker.core.environment import hardware

__all__ = ["hardware"]
