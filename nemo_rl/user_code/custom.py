"""A part of a run that the user wrote, together with the options that the config gives it."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from nemo_rl.errors import UserError
from nemo_rl.user_code.code import UserCode
from nemo_rl.user_options import call_by_name, validated


@dataclass(frozen=True)
class Custom:
    """A user's function or class with its options. Pickling this sends both to a worker.

    Calling it passes the options, and those of the inputs that the function names:

        loss = Custom.read("loss.py:quadratic", "grpo.loss.name", {"reach": 0.3}, inputs=["ratio", "entropy"])
        loss(ratio=ratio, entropy=entropy)  # quadratic(ratio=ratio, reach=0.3)
    """

    code: UserCode
    key: str  # the config's key that names the code
    options_key: str  # the config's key that holds the options
    options: dict[str, Any]
    inputs: tuple[str, ...]  # the names that the function can ask for

    @classmethod
    def read(cls, reference: str, key: str, options: dict[str, Any], inputs: Collection[str] = ()) -> "Custom":
        """Load the code at the config's `key`. Raise UserError unless it takes these options."""
        section, _, last = key.rpartition(".")
        options_key = f"{section}.kwargs" if last in ("name", "function", "agent") else f"{key}_kwargs"
        custom = cls(UserCode.read(reference, key), key, options_key, options, tuple(inputs))
        for name in options:
            if name in inputs:
                raise UserError(f"{options_key}.{name} would hide the input of that name. Rename it.")
        _ = custom._validated_options  # so that a mistake shows now, before any model loads
        return custom

    @cached_property
    def function(self) -> Callable[..., Any]:
        """The function or class itself."""
        with self.code.blamed(self.key):
            return self.code.load(afresh=False)

    @cached_property
    def _validated_options(self) -> dict[str, Any]:
        return validated(self.function, self.options, self.options_key, self.inputs)

    def __call__(self, **inputs: Any) -> Any:
        with self.code.blamed(self.key):
            return self.unblamed(**inputs)

    def unblamed(self, **inputs: Any) -> Any:
        """Call the function, and let its errors pass as they are."""
        return call_by_name(self.function, inputs, self._validated_options)

    def __reduce__(self) -> tuple[Any, ...]:
        # The cached function is left out, because another process could not import it.
        return Custom, (self.code, self.key, self.options_key, self.options, self.inputs)
