"""Engines behind an HTTP server: those of `generation.urls`, and the client of our own SGLang."""

from nemo_rl.models.generation.interface import Engine, EngineSpec
from nemo_rl.models.generation.remote.settings import check

__all__ = ["check", "connect"]


def connect(spec: EngineSpec, url: str) -> Engine:
    """The engine that is running at `url`, once it has shown that it can serve this run."""
    from nemo_rl.models.generation.remote import sglang, vllm

    check(spec)
    return (sglang if spec.backend == "sglang" else vllm).connect(spec, url)
