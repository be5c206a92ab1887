"""Options of the `generation.endpoint` section."""

from nemo_rl.config.section import Section


class EndpointConfig(Section):
    enabled: bool = False
    """Serve the policy in training through OpenAI's API."""
