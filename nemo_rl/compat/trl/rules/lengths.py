"""The limits on the tokens of a row, a prompt and a response."""

import math

from nemo_rl.compat.recipe import NoEffect, Unsupported, View
from nemo_rl.compat.rules import Values
from nemo_rl.compat.trl.rules.programs import is_at_most, samples

_PROMPT_ROOM = 2048  # tokens, where TRL sets no limit


def row_length(tokens: int | None, view: View) -> Values:
    if tokens is None:
        raise Unsupported("a row always has a limit, so give one that fits your longest")
    if view["trainer"] != "gkd":
        return {"policy.max_seq_len": tokens}
    if not samples(view):
        return {"policy.max_seq_len": tokens, "data.tokenization.truncation_side": "keep_end"}
    # TRL cuts a prompt to what fits beside the row's own reply, which is not read here.
    return {"policy.max_seq_len": tokens + view["max_new_tokens"], "data.overlong_prompts": "error"}


def truncation(mode: str, view: View) -> str:
    if view["trainer"] not in ("sft", "dpo"):
        raise NoEffect("it says which end of a prompt max_prompt_length keeps")
    if view["trainer"] == "sft" and view["packing"]:
        raise NoEffect("packing keeps the start of a long row")
    return {"keep_start": "right", "keep_end": "keep_end"}[mode]


def _cuts_prompts(view: View) -> bool:
    """Return whether max_prompt_length has an effect. Later releases took the key for a while, and ignored it."""
    last = {"grpo": "0.25", "rloo": "0.26", "kto": "0.26", "orpo": "0.27", "cpo": "0.27", "dpo": "0.28"}
    return view["trainer"] in last and is_at_most(last[view["trainer"]], view)


def prompt_length(tokens: int, view: View) -> Values:
    if not _cuts_prompts(view):
        raise NoEffect("this release of TRL does not read it")
    if samples(view):
        return {"data.max_prompt_length": tokens, "data.overlong_prompts": "left"}
    if tokens >= (view["max_length"] or math.inf):
        raise NoEffect("max_length is no longer")
    if view["trainer"] == "dpo" and not is_at_most("0.17", view):  # until then, padding counted towards max_length
        return {"data.tokenization.max_prompt_length": tokens}
    raise Unsupported("this trainer cuts a long row in a way of its own; if none is over max_length, nothing is lost")


def completion_length(tokens: int, view: View) -> Values:
    """Translate the limit on a response, and derive the limit on a whole sequence."""
    if not samples(view):
        raise Unsupported("only a whole row is cut, at max_length")
    values: Values = {"generation.max_new_tokens": tokens}
    if _cuts_prompts(view) and view["max_prompt_length"]:
        return values | {"policy.max_seq_len": view["max_prompt_length"] + tokens}
    # TRL takes a prompt of any length, so one that does not fit here must not be dropped in silence.
    values["data.overlong_prompts"] = "error"
    if view["vllm_max_model_length"]:
        values["policy.max_seq_len"] = view["vllm_max_model_length"]
    elif tokens > _PROMPT_ROOM:
        values["policy.max_seq_len"] = tokens + _PROMPT_ROOM
    return values
