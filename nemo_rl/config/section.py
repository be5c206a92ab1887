"""What every group of options has in common."""

import os
import re
from collections.abc import Sequence
from typing import Annotated, Any, get_args

from pydantic import AfterValidator, BaseModel, ConfigDict, PlainSerializer, ValidationInfo, field_validator

from nemo_rl.config.credentials import HIDDEN
from nemo_rl.config.hiding import hide_secrets, was_hidden
from nemo_rl.config.objects import CODE_REFERENCE
from nemo_rl.config.suggestions import similar_name

# The user's own code: `PATH.py:NAME`, or the reference to a function or class that was given as an object.
CUSTOM_PATTERN = rf".+\.py:\w+|{CODE_REFERENCE}"

# Arguments for someone else's code. They may hold secrets, which `model_dump` leaves out.
Arguments = Annotated[dict[str, Any], PlainSerializer(lambda arguments: hide_secrets(arguments))]
Secret = Annotated[str, PlainSerializer(lambda _: HIDDEN)]


def _refuse_credentials(location: str) -> str:
    if re.search(r"://[^/]*:[^/]*@|^https?://.*\?.*=", location):
        raise ValueError(
            "a password or a query in a URL would reach logs and saved configs; "
            "give credentials through fsspec's configuration or your storage's environment variables"
        )
    return location


# A path, a Hub id or a URL.
Location = Annotated[str, AfterValidator(_refuse_credentials)]


def is_switched_on(variable: str) -> bool:
    return os.environ.get(variable, "").lower() not in ("", "0", "false", "no", "off")


def is_custom(name: str) -> bool:
    """Whether a value names the user's code, and not one of our own parts."""
    return bool(re.fullmatch(CUSTOM_PATTERN, name))


def named_or_custom(names: Sequence[str]) -> AfterValidator:
    """For a choice between our own parts and one in the user's file."""

    def check(name: str) -> str:
        if name not in names and not is_custom(name):
            similar = similar_name(name, names)
            nearest = f" Did you mean {similar}?" if similar else ""
            raise ValueError(
                f"choose from {', '.join(names)}, or name your own as PATH.py:NAME, not {name!r}.{nearest}"
            )
        return name

    return AfterValidator(check)


class Section(BaseModel):
    """Unknown keys are refused, and each field's docstring is its entry in the options reference."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
        protected_namespaces=(),
        defer_build=True,
    )

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_a_switch_as_a_number(cls, value: Any, info: ValidationInfo) -> Any:
        # Pydantic would read `learning_rate: yes` as 1.0.
        annotation = cls.model_fields[str(info.field_name)].annotation
        if isinstance(value, bool) and bool not in (annotation, *get_args(annotation)):
            raise ValueError("this is not a true-or-false option")
        return value

    @field_validator("*")
    @classmethod
    def _refuse_what_was_hidden(cls, value: Any) -> Any:
        if isinstance(value, dict) and (hidden := [str(name) for name, item in value.items() if was_hidden(item)]):
            raise ValueError(f"{', '.join(hidden)} was hidden when this config was saved; give its value again")
        if was_hidden(value):
            raise ValueError("this was hidden when the config was saved; give its value again")
        return value
