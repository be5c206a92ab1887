"""Chat templates on a tokenizer that can spell anything, and rows as the text that is trained."""

import functools
import re
from importlib.resources import files
from itertools import groupby
from pathlib import Path

import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from nemo_rl.config.data import DataConfig
from nemo_rl.data.encoding import Encoder
from nemo_rl.data.messages import to_messages
from nemo_rl.data.task import Chat, Example
from nemo_rl.data.template import Template

CASES = Path(__file__).parents[1] / "cases" / "chats"
# What the families' own tokenizers have as special tokens.
_SPECIAL = re.compile(
    r"<\|[\w:|]+\|?>|<\w+\|>|<\uff5c[\w\u2581]+\uff5c>|<\w+_of_\w+>|\[[A-Z_/]{4,}\]|<SPECIAL_\d+>|<seed:[be]os>|\[e~\["
)

_PROPERTIES = {
    "item": {"type": "string", "description": "Which"},
    "least": {"type": "integer", "description": "How many"},
    "fresh": {"type": "boolean", "description": "Only those"},
    "shops": {"type": "array", "items": {"type": "string"}, "description": "Where"},
}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": ["item"]}
TOOLS = [{"type": "function", "function": {"name": "stock", "description": "Count an item", "parameters": _PARAMETERS}}]


def shipped_with_trl(name):
    """A model's own template."""
    return (files("trl") / "chat_templates" / f"{name}.jinja").read_text()


def byte_tokenizer(source, special=()):
    backend = Tokenizer(models.BPE({c: i for i, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    tokens = dict.fromkeys(["<bos>", "<eos>", *special, *_SPECIAL.findall(source)])
    backend.add_special_tokens([AddedToken(token, normalized=False) for token in tokens])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<bos>", eos_token="<eos>", chat_template=source
    )


@functools.cache
def template_of(source):
    return Template(byte_tokenizer(source))


def calling(*arguments, content="", **more):
    calls = [{"type": "function", "function": {"name": "stock", "arguments": own}} for own in arguments]
    return {"role": "assistant", "content": content, "tool_calls": calls, **more}


def encoded(template, *chats, tools=None, start=0):
    """One chat is a demonstration, and two are a pair. Return each sequence's stretches, and the row's remarks."""
    sides = tuple(Chat(to_messages(chat, "user", "the row"), start, tools) for chat in chats)
    (row,) = Encoder(template, DataConfig(), 10**6, "all").encode_chunk([Example(sides)])
    sequences = []
    for _, tokens, trained in row.sequences:
        runs = groupby(zip(tokens, trained, strict=True), lambda pair: pair[1])
        sequences.append([(template.decode([token for token, _ in run]), bool(on)) for on, run in runs])
    return sequences, [remark.text for remark in row.remarks]


def bracketed(sequences):
    """Each sequence as text, with what is trained in ⟦ ⟧."""
    return ["".join(f"⟦{text}⟧" if on else text for text, on in stretches) for stretches in sequences]
