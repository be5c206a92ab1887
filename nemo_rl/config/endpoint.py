"""Options of the `generation.endpoint` section."""

from ipaddress import ip_address
from typing import Self

from pydantic import Field, model_validator

from nemo_rl.config.section import Secret, Section


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class EndpointConfig(Section):
    enabled: bool = False
    """Serve the policy in training through OpenAI's API."""
    host: str = Field("127.0.0.1", min_length=1)
    """The address to listen at, on the machine that runs the command. Any but a loopback one needs `api_key`."""
    port: int = Field(8000, ge=0, le=65535)
    """The port. 0 takes a free one, which the run prints."""
    api_key: Secret | None = Field(None, repr=False)
    """The key that every request must carry. `${oc.env:NAME}` reads it from the environment. It is never saved."""

    @model_validator(mode="after")
    def _is_guarded(self) -> Self:
        if self.enabled and not (self.api_key or is_loopback(self.host)):
            raise ValueError(f"others can reach the host {self.host}, so set api_key")
        return self
