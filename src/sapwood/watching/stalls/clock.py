"""Decides when a pause has become a stall. It is told how much time has passed, and reads no clock itself."""

from dataclasses import dataclass

_LEAST = 180.0
"""Seconds. The default is never shorter, since a run's first checkpoint comes with no earlier one to compare with."""
_TIMES_THE_LONGEST = 5
"""A pause is ordinary up to this many times the longest that the run has come back from."""
_SHARE_OF_TIMEOUT = 0.75
"""How much of a process group's timeout may pass. The rest is for the ranks to answer: 150 s of NCCL's 600."""
_LONGEST_CHORE = 1800.0
"""Seconds for which a lone process may be busy with something other than its loop."""


@dataclass
class Clock:
    """Keeps two ages: since the loop last moved, and since the process was last seen busy with ordinary work.

    >>> clock = Clock(None)
    >>> clock.advance(100, has_moved=False, is_busy=False)
    >>> clock.left
    80.0
    >>> clock.advance(1, has_moved=True, is_busy=False)
    >>> clock.patience
    500.0
    >>> clock.timeout = 600
    >>> clock.patience
    450.0
    """

    hang_after: float | None
    """The user's choice, or None to go by the run's pace."""
    timeout: float | None = None
    """That of the process group, if there is one."""
    quiet: float = 0.0
    still: float = 0.0
    longest: float = 0.0

    def advance(self, seconds: float, *, has_moved: bool, is_busy: bool) -> None:
        if has_moved:
            self.longest = max(self.longest, self.quiet)
            self.quiet = self.still = 0.0
            return
        self.quiet += seconds
        self.still = 0.0 if is_busy else self.still + seconds

    @property
    def patience(self) -> float:
        """Give the seconds for which the process may stand still."""
        if self.hang_after is not None:
            return self.hang_after
        by_pace = max(_LEAST, _TIMES_THE_LONGEST * self.longest)
        if self.timeout is None:
            return by_pace
        return min(by_pace, self._before_timeout(self.timeout))

    @property
    def latest(self) -> float:
        """Give the seconds after which a pause is reported however busy this or another rank is."""
        if self.timeout is None:
            return max(self.patience, _LONGEST_CHORE)
        return max(self.patience, self._before_timeout(self.timeout))

    @property
    def left(self) -> float:
        """Give the seconds until this process counts as stalled."""
        return min(self.patience - self.still, self.latest - self.quiet)

    def _before_timeout(self, timeout: float) -> float:
        """A pause that the run has come back from is not reported again, though it is close to the timeout."""
        return max(_SHARE_OF_TIMEOUT * timeout, 1.2 * self.longest)
