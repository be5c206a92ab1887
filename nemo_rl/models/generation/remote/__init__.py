"""Clients for engines behind an HTTP server: those of `generation.urls`, and the SGLang that the library starts."""

from nemo_rl.models.generation.interface import Engine, EngineSpec
from nemo_rl.models.generation.remote.settings import check

__all__ = ["check", "connect"]


def connect(spec: EngineSpec, url: str) -> Engine:
    """Check that the server at `url` can serve this run, and return an engine that talks to it."""
    from nemo_rl.models.generation.remote import sglang, vllm

    check(spec)
    if spec.backend == "sglang":
        return sglang.connect(spec, url)
    return vllm.connect(spec, url)
