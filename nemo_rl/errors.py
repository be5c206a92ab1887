"""The ways in which a run stops on purpose."""

import os


class UserError(Exception):
    """A mistake in the user's input. The message names the key, or the file and line."""


class RunError(Exception):
    """A fault while running, such as a worker that raised. The message names where it happened."""


class ServiceError(RunError):
    """A failure that the policy did not cause. Raise it in a tool or an environment to have the episode replayed."""


class NoSamples(RunError):
    """A step cannot get its samples."""


class Preempted(SystemExit):
    """The run was asked to stop, or is out of time, and the same call goes on with it. Uncaught, it is status 75."""

    def __init__(self) -> None:
        super().__init__(os.EX_TEMPFAIL)
