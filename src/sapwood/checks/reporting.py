"""Asks the checks for their problems when a run has ended, and makes one report of those of all ranks."""

import dataclasses
import fnmatch
from collections.abc import Iterable
from typing import Any

from sapwood._text import listed
from sapwood.checks.listener import CheckListener, describe
from sapwood.checks.meeting import Meeting
from sapwood.checks.problem import Problem, Report
from sapwood.checks.ranks import RankCheck
from sapwood.checks.run import Check, NotMade


class Reporter:
    def __init__(self, listener: CheckListener, kinds: list[str], ignored: list[str]) -> None:
        self._listener, self._kinds, self._ignored = listener, kinds, ignored
        self._problems: list[Problem] = []
        self._found: set[str] = set()
        """The kinds that have problems, even if their names are ignored."""
        self._reasons = listener.failures | dict.fromkeys(ignored, "ignored")
        self._rank_checks = [check for check in listener.checks if isinstance(check, RankCheck)]

    def fill(self, report: Report, meeting: Meeting, *, has_failed: bool) -> None:
        """Fill in `report`. If the script has failed, wait for no other rank."""
        for check in self._listener.checks:
            if not isinstance(check, RankCheck):
                self._ask(check)
        if self._listener.failures and not self._listener.checks:
            message = f"Nothing could be checked: {next(iter(self._listener.failures.values()))}."
            self._problems.append(Problem("no-update", None, None, None, message, "Report this as a bug in Sapwood."))

        others: dict[int, Any] = {}
        if has_failed:
            meeting.excuse()
        elif meeting.rank == 0:
            others = meeting.gather()
        elif (answer := meeting.ask(self._message())) is not None:
            self._problems = [Problem(**fields) for fields in answer["problems"]]
            self._reasons = answer["reasons"]
        if not meeting.is_reported_by_first:
            self._take_in(others)
        if meeting.rank == 0 and not has_failed:
            meeting.answer(others, {"problems": self._plain_problems(), "reasons": self._reasons})

        report.problems = self._problems
        report.updates = self._listener.run.updates
        report.checked = [kind for kind in self._kinds if kind not in self._reasons]
        report.not_checked = {kind: self._reasons[kind] for kind in self._kinds if kind in self._reasons}

    def _ask(self, check: Check) -> None:
        try:
            problems = list(check.problems())
        except NotMade as reason:
            self._reasons[check.kind] = str(reason)
            return
        except Exception as error:
            self._reasons[check.kind] = describe(error)
            return
        if problems and self._found.isdisjoint(check.explained_by):
            self._found.add(check.kind)
            self._problems += _merged(problem for problem in problems if not _is_ignored(problem.name, self._ignored))

    def _plain_problems(self) -> list[dict[str, Any]]:
        return [dataclasses.asdict(problem) for problem in self._problems]

    def _message(self) -> dict[str, Any]:
        facts = {check.kind: check.facts() for check in self._rank_checks}
        return {"problems": self._plain_problems(), "facts": facts}

    def _take_in(self, others: dict[int, Any]) -> None:
        """Add the problems that only other ranks have, and those that show between the ranks."""
        known = {(problem.kind, problem.line) for problem in self._problems}
        for rank, message in others.items():
            problems = [Problem(**fields) for fields in message["problems"]]
            for problem in problems:
                if (problem.kind, problem.line) not in known:
                    self._problems.append(dataclasses.replace(problem, message=f"On rank {rank}: {problem.message}"))
            known.update((problem.kind, problem.line) for problem in problems)
        for check in self._rank_checks:
            check.others = {rank: message["facts"].get(check.kind) for rank, message in others.items()}
            self._ask(check)


def _is_ignored(name: str | None, patterns: list[str]) -> bool:
    return name is not None and any(fnmatch.fnmatchcase(f"{name}.", f"{pattern}.*") for pattern in patterns)


def _merged(problems: Iterable[Problem]) -> list[Problem]:
    """Make one problem for each line and fix, under the first name that it concerns."""
    groups: dict[object, list[Problem]] = {}
    for problem in problems:
        groups.setdefault((problem.file, problem.line, problem.fix), []).append(problem)
    merged = []
    for first, *rest in groups.values():
        others = dict.fromkeys(other.name for other in rest if other.name not in (None, first.name))
        more = f" The same holds for {listed(others, 4)}." if others else ""
        merged.append(dataclasses.replace(first, message=first.message + more))
    return merged
