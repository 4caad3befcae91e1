"""The regularizer for loops that handle one task at a time."""

from mer_plugin._hook.hook import MERHook

__all__ = ["MERHook"]
