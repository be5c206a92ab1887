"""Reading a command that takes TRL's `--key value` flags, such as `trl sft ...` or `accelerate launch sft.py ...`."""

import json
import re
from typing import NamedTuple

from nemo_rl.compat.words import is_unset_variable, unknown_parts
from nemo_rl.errors import UserError

_TRAINERS = "sft|dpo|kto|orpo|cpo|reward|grpo|rloo|distillation|gkd"
_LAUNCHERS = ("launch", "torchrun", "torch.distributed.run")  # the word after which a launcher's own flags begin
_LISTS = ("lora_target_modules", "lora_target_parameters", "lora_modules_to_save", "reward_funcs", "reward_weights")


class TrlCommand(NamedTuple):
    """A command of TRL's, with its flags as `key=value` words."""

    entry_point: str
    config: str | None  # the file that `--config` names
    overrides: list[str]


def find_entry_point(words: list[str]) -> int | None:
    """Return the position of the trainer in `trl sft`, or of a script with TRL's flags. Any other command has none."""
    for index, word in enumerate(words):
        previous = words[index - 1] if index else ""
        if previous.rpartition("/")[2] == "trl" and re.fullmatch(_TRAINERS, word):
            return index
        if (word.endswith(".py") and not word.startswith("-")) or (previous == "-m" and word not in _LAUNCHERS):
            flags = {flag.partition("=")[0] for flag in words[index:]}
            is_a_trainer = re.search(rf"(^|[/.])({_TRAINERS})(\.py)?$", word)
            trains = flags & {"--learning_rate", "--per_device_train_batch_size", "--dataset_name", "--config"}
            if (is_a_trainer and trains) or ("--model_name_or_path" in flags and trains):
                return index
            return None
    return None


def parse_command(words: list[str], index: int, where: str) -> TrlCommand:
    """Read the command whose entry point is at `index`. Its launcher's flags count as keys too."""
    start = next((position + 1 for position, word in enumerate(words[:index]) if word in _LAUNCHERS), index)
    flags = _flags([word for word in words[start:index] if word != "-m"], where)
    flags.pop("gradient_accumulation_steps", None)  # the trainer's own takes the place of the launcher's
    flags |= _flags(words[index + 1 :], where)
    config = flags.pop("config", [None])
    is_subcommand = re.fullmatch(_TRAINERS, words[index]) and words[index - 1] != "-m"
    entry_point = f"trl {words[index]}" if is_subcommand else words[index]
    return TrlCommand(entry_point, config[-1], [_override(key, values) for key, values in flags.items()])


def _flags(words: list[str], where: str) -> dict[str, list[str]]:
    """Return the words after each flag, by its name."""
    flags: dict[str, list[str]] = {}
    values = None
    for word in words:
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            values = flags[name.replace("-", "_")] = [value] if equals else []
        elif values is not None:
            values.append(word)
        elif not is_unset_variable(word):
            raise UserError(f"{where}: {word!r:.80} follows no --flag")
    return flags


def _override(key: str, values: list[str]) -> str:
    """Return a flag as `key=value`. Alone, `--packing` turns its key on and `--no_packing` turns it off."""
    if not values:
        return f"{key.removeprefix('no_')}={not key.startswith('no_')}"
    if unknown_parts("".join(values)) or (len(values) == 1 and key not in _LISTS):
        return f"{key}={' '.join(values)}"
    items = [value if re.fullmatch(r"[-+.\de]+", value) else json.dumps(value) for value in values]
    return f"{key}=[{', '.join(items)}]"
