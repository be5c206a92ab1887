"""The two ways in which a run stops on purpose."""


class UserError(Exception):
    """A mistake in the user's input. The message names the key, or the file and line."""


class RunError(Exception):
    """A fault while running, such as a worker that raised. The message names where it happened."""
