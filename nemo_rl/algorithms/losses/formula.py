"""An estimator or a policy loss is a plain function, ours or a user's. It gets the inputs and options that it names."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from nemo_rl.batch import require_one_each
from nemo_rl.config.supervised import CustomLossConfig
from nemo_rl.errors import UserError
from nemo_rl.user_code import Custom
from nemo_rl.user_options import call_by_name, parameters


@dataclass(frozen=True)
class Formula:
    """A function that is called with those of the offered inputs and options that its parameters name."""

    function: Callable[..., Any]
    options: dict[str, Any] = field(default_factory=dict)  # of a function of ours

    @classmethod
    def from_config(
        cls, options: dict[str, Any], section: str, ours: Mapping[str, Callable[..., Any]], inputs: Collection[str]
    ) -> "Formula":
        """Return the function that a section of the config names: one of `ours`, or the user's."""
        if options["name"] in ours:
            return cls(ours[options["name"]], options)
        return cls(Custom.read(options["name"], f"{section}.name", options["kwargs"], inputs))

    @classmethod
    def of_user(cls, options: CustomLossConfig, section: str, inputs: Collection[str]) -> "Formula | None":
        """Return the user's function that a section names, if it names one."""
        if not options.name:
            return None
        return cls(Custom.read(options.name, f"{section}.name", options.kwargs, inputs))

    @property
    def custom(self) -> Custom | None:
        return self.function if isinstance(self.function, Custom) else None

    @property
    def reads(self) -> set[str]:
        return set(parameters(self.custom.function if self.custom else self.function))

    def __call__(self, **inputs: Any) -> Any:
        if self.custom:
            return self.custom(**inputs)
        return call_by_name(self.function, self.options | inputs)

    def columns(self, main: str, count: int, inputs: Mapping[str, Any], unit: str = "tokens") -> dict[str, Tensor]:
        """Call the function, which returns the `main` column or a dict that has it. Each must have `count` values."""
        result = self(**inputs)
        columns = result if isinstance(result, dict) else {main: result}
        if self.custom:
            for name in dict.fromkeys([main, *columns]):
                self._check_column(name, columns.get(name), count, unit)
        return columns

    def terms(self, count: int, inputs: Mapping[str, Any], unit: str = "tokens") -> dict[str, Tensor]:
        """Call a loss function. The other columns of a user's are named `terms/NAME`, so they hide none of ours."""
        columns = self.columns("loss", count, inputs, unit)
        if not self.custom:
            return columns
        return {name if name == "loss" else f"terms/{name}": column for name, column in columns.items()}

    def _check_column(self, name: str, column: object, count: int, unit: str) -> None:
        """Check that a column from the user's function has one value for each token, pair or other `unit`."""
        assert self.custom
        hint = "`batch.spread` repeats a value for each response over its tokens." if unit == "tokens" else ""
        require_one_each(column, count, unit, f"{self.custom.key}: `{name}` of {self.custom.code}", hint)

    def fault(self, what: str) -> UserError:
        """Return the error for a mistake in the user's function, with its key and its name."""
        assert self.custom
        return UserError(f"{self.custom.key}: {self.custom.code} {what}")
