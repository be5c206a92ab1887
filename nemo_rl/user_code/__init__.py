"""The user's functions and classes, whether they are named as `PATH.py:NAME` or given as objects."""

from nemo_rl.user_code.code import PACKAGE, UserCode, import_plugins
from nemo_rl.user_code.custom import Custom
from nemo_rl.user_code.fingerprint import fingerprint_of

__all__ = ["PACKAGE", "Custom", "UserCode", "fingerprint_of", "import_plugins"]
