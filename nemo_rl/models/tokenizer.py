"""The tokenizer, with the run's chat template and the tokens that it needs."""

import json
import logging
import re
from collections.abc import Iterable
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from transformers import AutoProcessor

from nemo_rl.config.policy import PolicyConfig, is_jinja
from nemo_rl.data.processing import Processor
from nemo_rl.data.template import Template
from nemo_rl.errors import UserError
from nemo_rl.extras import how_to_install
from nemo_rl.models.huggingface import stored_tokenizer
from nemo_rl.models.origin import loading, locate, pin
from nemo_rl.models.remote_code import tokenizer_needs_own_code
from nemo_rl.remote import fetch_file, is_url

log = logging.getLogger("nemo_rl")

NAMED_TEMPLATES = ("chatml", "qwen", "alpaca", "plain")
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
_TEMPLATE_KEY = "policy.chat_template"
_LOOKS_SPECIAL = re.compile(r"<\|[^\s<>|]+\|>")


def load_tokenizer(name: str, key: str) -> Any:
    """Load a model's tokenizer. An adapter that has none uses its base's. `key` is the config key, for errors."""
    with loading(key, name):
        origin = locate(name)
        if origin.base and not origin.has("tokenizer_config.json"):
            return load_tokenizer(origin.base, key)
        return stored_tokenizer(origin.files)


def load_processor(folder: str, settings: dict[str, Any]) -> Processor:
    """Load a vision-language model's processor with these settings."""
    if not all(find_spec(package) for package in ("PIL", "torchvision", "av")):
        raise UserError(f"a vision-language model needs more packages. {how_to_install('vision')}")
    processor = AutoProcessor.from_pretrained(
        folder, trust_remote_code=tokenizer_needs_own_code(folder), mistral_format=False, **settings
    )
    known = {*vars(processor), *processor.image_processor.to_dict()}
    if hasattr(processor, "video_processor"):
        known |= {"min_pixels", "max_pixels"}  # Qwen's processors take these, but do not keep them by these names
    if unknown := [setting for setting in settings if setting not in known]:
        raise UserError(f"policy.processor_kwargs.{unknown[0]}: the processor has no such setting")
    return Processor(processor)


def prepare_tokenizer(config: PolicyConfig, model: str) -> tuple[Any, tuple[int, ...]]:
    """Return the policy's tokenizer with the run's chat template, and the ids of the tokens that were added to it."""
    if config.tokenizer_name:
        tokenizer = load_tokenizer(pin(config.tokenizer_name, "policy.tokenizer_name"), "policy.tokenizer_name")
    else:
        tokenizer = load_tokenizer(model, "policy.model_name")
        tokenizer.chat_template = _template_of_processor(model) or tokenizer.chat_template
    wanted: Iterable[str] = []  # the special tokens that the vocabulary must have
    if config.chat_template:
        wanted = _set_template(tokenizer, config.chat_template)
    _set_template_defaults(tokenizer, config.chat_template_kwargs)
    if config.special_tokens is not None:
        wanted = config.special_tokens
    known = tokenizer.get_vocab() if wanted else {}  # a large vocabulary takes a while to copy
    new = [token for token in dict.fromkeys(wanted) if token not in known]
    if new:
        tokenizer.add_tokens(new, special_tokens=True)
        log.warning("The vocabulary has new tokens, which the model has yet to learn: %s", " ".join(new))
    return tokenizer, tuple(tokenizer.convert_tokens_to_ids(new))


def _template_of_processor(name: str) -> str | None:
    """Return the template that a multimodal model keeps for its processor alone. The tokenizer's may know no images."""
    origin = locate(name)
    if origin.has("chat_template.jinja"):  # the tokenizer and the processor both read this one
        return None
    for file in ("chat_template.json", "processor_config.json"):
        if origin.has(file) and (template := json.loads(Path(origin.files, file).read_bytes()).get("chat_template")):
            return template
    return _template_of_processor(origin.base) if origin.base else None


def tokens_without_rows(config: PolicyConfig, tokenizer: Any, rows: int) -> tuple[int, ...]:
    """Return the tokens that lie past the `rows` of the model's embedding, and that the run needs.

    Many tokenizers have special tokens that their model never had, such as the image mark of the smallest Gemma 3.
    A row would change the model, so those get one only if the template writes them or the user names them.
    """
    special = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
    named = {tokenizer.bos_token, tokenizer.eos_token, *(config.special_tokens or ())}
    template = str(tokenizer.chat_template or "")
    needed = []
    for token, index in tokenizer.get_vocab().items():
        if index < rows:
            continue
        if index not in special or token in named or token in template:
            needed.append(index)
    return tuple(needed)


def no_row_error(token: int, tokenizer: Any, key: str) -> UserError:
    """Return the error for a sample with a token that lies past the embedding of the model at `key`."""
    text = tokenizer.convert_ids_to_tokens(token) or "unknown to its tokenizer"
    return UserError(
        f"{key}: the model's embedding has no row for token {token} ({text}), which a sample contains. "
        "Remove it from the data, or give the policy a row for it by naming it in policy.special_tokens."
    )


def unlearned_tokens(config: PolicyConfig, template: Template, *configs: Any) -> tuple[int, ...]:
    """Return the existing tokens whose embeddings LoRA must train.

    They are those that the user names, and the template's if the model does not end its turns with them. A base model
    has such tokens in its vocabulary, but has never seen them.
    """
    tokenizer = template.tokenizer
    tokens = set(tokenizer.convert_tokens_to_ids(config.special_tokens or []))
    if template.stop_token is not None and template.stop_token not in _end_tokens(configs):
        text = template.sample_text()
        added = tokenizer.added_tokens_decoder
        for token in template.encode([text])[0]:
            is_written_by_template = token in added and added[token].content in text
            if is_written_by_template and token != tokenizer.bos_token_id:
                tokens.add(token)
    return tuple(sorted(tokens))


def stop_tokens(chosen: int | list[int] | None, template: Template, *configs: Any) -> frozenset[int]:
    """Return the stop tokens that the user chose, or else the template's and every `eos_token_id`."""
    if chosen is not None:
        return frozenset(chosen if isinstance(chosen, list) else [chosen])
    return frozenset([*template.end_tokens, *_end_tokens([template.tokenizer, *configs])])


def _end_tokens(sources: Iterable[Any]) -> list[int]:
    """Return every `eos_token_id` of some tokenizers and configs."""
    tokens = []
    for source in sources:
        eos = getattr(source, "eos_token_id", None)
        if isinstance(eos, list):
            tokens += eos
        elif eos is not None:
            tokens.append(eos)
    return tokens


def _set_template(tokenizer: Any, name: str) -> list[str]:
    """Give the tokenizer the chat template that `name` stands for, and return the special tokens that it writes."""
    path = Path(name).expanduser()
    if is_jinja(name):
        tokenizer.chat_template = name
    elif name in NAMED_TEMPLATES:
        opening = "{{ bos_token }}" if Template(tokenizer).opening_tokens else ""
        built_in = files("nemo_rl.data") / "templates" / f"{name}.jinja"
        tokenizer.chat_template = opening + built_in.read_text()
    elif path.is_file() or path.suffix in (".jinja", ".j2", ".jinja2"):
        try:
            file = fetch_file(name) if is_url(name) else path
            tokenizer.chat_template = file.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeDecodeError, UserError) as error:
            raise UserError(f"{_TEMPLATE_KEY}: cannot read {name}: {error}") from error
    elif "/" not in name and not path.is_dir():
        raise UserError(f"{_TEMPLATE_KEY}: {name!r} is no file, no model, and none of {', '.join(NAMED_TEMPLATES)}")
    else:  # the template of another model
        other_tokenizer = load_tokenizer(pin(name, _TEMPLATE_KEY), _TEMPLATE_KEY)
        Template(other_tokenizer).require()
        tokenizer.chat_template = other_tokenizer.chat_template
        text = Template(tokenizer).sample_text()
        return [token for token in other_tokenizer.get_added_vocab() if token.strip() and token in text]
    return _LOOKS_SPECIAL.findall(Template(tokenizer).sample_text())


def _set_template_defaults(tokenizer: Any, variables: dict[str, Any]) -> None:
    """Write default values for variables into the chat template, so that an export renders as training did."""
    if not variables:
        return
    Template(tokenizer).require()
    template = tokenizer.get_chat_template()
    for name, value in variables.items():
        if not (name.isidentifier() and re.search(rf"\b{name}\b", template)):
            raise UserError(f"policy.chat_template_kwargs.{name}: the chat template does not use such a variable")
        default = f"{{% if {name} is not defined %}}{{% set {name} = {value!r} %}}{{% endif %}}"
        # Jinja drops a newline that follows a block tag. The empty expression protects the template's first one.
        template = default + "{{ '' }}" + template
    tokenizer.chat_template = template
