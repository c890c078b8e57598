"""Errors that end a command with one message and an exit status, never a traceback."""


class RanktraceError(Exception):
    """Its message names the file, the cause and the mend."""

    exit_status = 1


class GateError(RanktraceError):
    """The work was done and its outcome is not acceptable: a leak, a hang, a regression."""


class UsageError(RanktraceError):
    """The command, the config or the input cannot be used."""

    exit_status = 2


class UnreadableError(UsageError):
    """One input file cannot be read. The files beside it still can."""
