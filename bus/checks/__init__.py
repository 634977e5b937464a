"""Checking a result against what its caller expects of it."""

from bus.checks.checker import Checker

__all__ = ["Checker"]
