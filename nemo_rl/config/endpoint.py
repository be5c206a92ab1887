"""Options of the `generation.endpoint` section."""

from ipaddress import ip_address
from typing import Self

from pydantic import Field, model_validator

from nemo_rl.config.section import Secret, Section


def is_loopback(host: str) -> bool:
    """Return whether only this machine can reach the host."""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class EndpointConfig(Section):
    """An OpenAI-compatible server for the policy, while it trains or under `nemo-rl serve`."""

    enabled: bool = False
    """Serve the policy through an OpenAI-compatible API while it trains. `nemo-rl serve` turns this on."""
    host: str = Field("127.0.0.1", min_length=1)
    """The address to listen on, on the machine that runs the command. Any address other than loopback needs
    `api_key`."""
    port: int = Field(8000, ge=0, le=65535)
    """The port to listen on. 0 picks a free port, which the run prints."""
    api_key: Secret | None = Field(None, repr=False)
    """The key that every request must carry. `${oc.env:NAME}` reads it from the environment. It is never saved."""

    @model_validator(mode="after")
    def _require_a_key_off_loopback(self) -> Self:
        if self.enabled and not (self.api_key or is_loopback(self.host)):
            raise ValueError(f"others can reach the host {self.host}, so set api_key")
        return self
