"""The exceptions with which the library stops a run."""

import os


class UserError(Exception):
    """A mistake in the config or the data. The message names the key, or the file and line.

    The command line prints it without a traceback and exits with status 2.

    Example:
        try:
            config = nemo_rl.load_config("sft", "my.yaml")
        except nemo_rl.UserError as error:
            print(error)
    """


class RunError(Exception):
    """A failure during a run, such as an exception in a worker. The message says where it happened."""


class ServiceError(RunError):
    """A failure that the policy did not cause. Raise it in a tool or an environment to have the episode replayed.

    Example:
        def search(query: str) -> str:
            try:
                return index.search(query)
            except ConnectionError as error:
                raise ServiceError("the search index is down") from error
    """


class NoSamples(RunError):
    """Raised when a step cannot collect the samples that it needs."""


class Preempted(SystemExit):
    """Raised when a run stops early because it received a stop signal or ran out of time.

    Make the same call again to resume. If nothing catches it, the process exits with status 75.
    """

    def __init__(self) -> None:
        super().__init__(os.EX_TEMPFAIL)
