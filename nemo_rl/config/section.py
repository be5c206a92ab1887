"""What every group of options has in common."""

import re
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, PlainSerializer, ValidationInfo, field_validator

_SECRET = re.compile(r"(^|[_-])(api_?key|key|token|secret|password|authorization|credentials?)$", re.IGNORECASE)


def _hide_secrets(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: "<hidden>" if _SECRET.search(str(key)) else _hide_secrets(item) for key, item in value.items()}


# Arguments for someone else's code. They may hold secrets, which never reach a printed or saved config.
Arguments = Annotated[dict[str, Any], PlainSerializer(_hide_secrets)]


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
        if isinstance(value, bool) and cls.model_fields[str(info.field_name)].annotation is not bool:
            raise ValueError("this is not a true-or-false option")
        return value
