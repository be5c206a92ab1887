"""The tokenizer, its chat template, and the tokens that end a turn."""

from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from nemo_rl.config.policy import PolicyConfig
from nemo_rl.errors import UserError
from nemo_rl.models.huggingface import loading


def load_tokenizer(config: PolicyConfig) -> Any:
    key = "policy.tokenizer_name" if config.tokenizer_name else "policy.model_name"
    tokenizer = _load(key, config.tokenizer_name or config.model_name)
    if config.chat_template:
        tokenizer.chat_template = _template(config.chat_template)
    if not tokenizer.chat_template:
        raise UserError(
            f"{config.chat_template or tokenizer.name_or_path} has no chat template. "
            "Set policy.chat_template to a Jinja file, or to a model that has one."
        )
    return tokenizer


def stop_tokens(chosen: int | list[int] | None, *sources: Any) -> frozenset[int]:
    """The tokens that the user chose, or else every `eos_token_id` of the sources."""
    lists = [getattr(source, "eos_token_id", None) for source in sources] if chosen is None else [chosen]
    return frozenset(token for ids in lists if ids is not None for token in (ids if isinstance(ids, list) else [ids]))


def _template(name: str) -> str | None:
    path = Path(name).expanduser()
    if not (path.is_file() or path.suffix in (".jinja", ".j2")):
        return _load("policy.chat_template", name).chat_template
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"policy.chat_template: cannot read {path}: {error}") from error


def _load(key: str, name: str) -> Any:
    with loading(key, name):
        return AutoTokenizer.from_pretrained(name, trust_remote_code=False)
