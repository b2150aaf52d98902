"""Finds the training bugs that raise nothing."""

from sapwood.checks.problem import Problem, Report
from sapwood.checks.session import check

__all__ = ["Problem", "Report", "check"]
