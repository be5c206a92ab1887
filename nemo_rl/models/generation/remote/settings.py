"""The checks of `generation.urls` that need no server."""

from urllib.parse import urlsplit

from nemo_rl.config.generation import GenerationConfig
from nemo_rl.errors import UserError
from nemo_rl.models.generation.interface import EngineSpec

KEY_VARIABLES = {"vllm": "VLLM_API_KEY", "sglang": "SGLANG_API_KEY and SGLANG_ADMIN_API_KEY"}


def check(spec: EngineSpec) -> None:
    """Raise a `UserError` for a malformed URL, or for an option that a running server cannot honour."""
    options = spec.options
    for number, url in enumerate(options.urls, 1):
        if not _is_plain(url):  # it may hold a secret, so the message does not quote it
            raise UserError(
                f"generation.urls: entry {number} must look like http://HOST:PORT, with no user name, password or "
                f"query. Keys are read from {KEY_VARIABLES[spec.backend]}."
            )
        if url.rstrip("/").endswith("/v1"):
            raise UserError(f"generation.urls: give the root of the server, without /v1: {url}")
    section = getattr(options, f"{spec.backend}_cfg")
    for name, default in type(section)():
        if getattr(section, name) != default:
            raise UserError(
                f"generation.{spec.backend}_cfg.{name}: the servers of generation.urls are running already, "
                "so set this where you start them"
            )
    if spec.backend == "vllm":
        _check_for_vllm(options)


def _check_for_vllm(options: GenerationConfig) -> None:
    if 0 < options.temperature < 0.01:
        raise UserError("generation.temperature: a vLLM server accepts only 0, or values of at least 0.01")
    if options.min_new_tokens and (options.ignore_eos or options.eos_token_id is not None):
        key = "ignore_eos" if options.ignore_eos else "eos_token_id"
        raise UserError(
            f"generation.min_new_tokens: a vLLM server would also suppress the model's own end tokens, "
            f"so it cannot be combined with generation.{key}"
        )


def _is_plain(url: str) -> bool:
    """Return whether this is an HTTP(S) address without credentials, a query or a fragment."""
    try:
        parts = urlsplit(url)
        has_address = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    return has_address and "@" not in parts.netloc and not parts.query and not parts.fragment
