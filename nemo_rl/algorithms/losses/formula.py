"""An estimator or a policy loss is a plain function, ours or a user's. It gets the inputs and options that it names."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from nemo_rl.errors import UserError
from nemo_rl.user_code import Custom
from nemo_rl.user_options import parameters


@dataclass(frozen=True)
class Formula:
    function: Callable[..., Any]
    options: dict[str, Any] = field(default_factory=dict)  # of a function of ours

    @classmethod
    def of(
        cls, options: dict[str, Any], section: str, ours: Mapping[str, Callable[..., Any]], inputs: Collection[str]
    ) -> "Formula":
        """The function that a section of the config names."""
        if options["name"] in ours:
            return cls(ours[options["name"]], options)
        return cls(Custom.read(options["name"], f"{section}.name", options["kwargs"], inputs))

    @property
    def custom(self) -> Custom | None:
        return self.function if isinstance(self.function, Custom) else None

    @property
    def reads(self) -> set[str]:
        return set(parameters(self.custom.function if self.custom else self.function))

    def __call__(self, **inputs: Any) -> Any:
        offered = self.options | inputs
        return self.function(**{name: offered[name] for name in self.reads if name in offered})

    def columns(self, main: str, tokens: int, **inputs: Any) -> dict[str, Tensor]:
        """It returns the `main` column, or a dict of columns that has it."""
        result = self(**inputs)
        columns = result if isinstance(result, dict) else {main: result}
        for name, column in ({main: None} | columns).items() if self.custom else ():
            if not torch.is_tensor(column) or column.shape != (tokens,):
                found = f"the shape {list(column.shape)}" if torch.is_tensor(column) else type(column).__name__
                raise self.fault(
                    f"must give `{name}` as a tensor with a value for each of the {tokens} tokens, and gave {found}. "
                    "`batch.spread` repeats a value for each response over its tokens."
                )
        return columns

    def fault(self, what: str) -> UserError:
        assert self.custom
        return UserError(f"{self.custom.key}: `{self.custom.code.name}` in {self.custom.code.path} {what}")
