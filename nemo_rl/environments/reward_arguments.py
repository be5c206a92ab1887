"""The arguments that a reward function is called with. `docs/rewards.md` lists them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nemo_rl.config.environment import RewardConfig, Scope
from nemo_rl.data.media import without_markers
from nemo_rl.data.task import Task
from nemo_rl.environments.interface import Exchange
from nemo_rl.environments.reward_function import Call, RewardFunction, Signature
from nemo_rl.environments.trl_rewards import TRL_LOGGERS, has_trl_signature, trl_arguments
from nemo_rl.errors import UserError

# A function that scores a group or a batch can also ask for these with an `s`.
_HAVE_PLURALS = (
    *("response", "reasoning", "content", "transcript", "prompt", "answer"),
    *("solution_str", "ground_truth", "data_source", "extra_info"),
)
_REPLY_PARTS = {"reasoning": "reasoning_content", "content": "content"}  # from a parameter's name to the reply's key


@dataclass(frozen=True)
class RewardArguments:
    """Builds the calls of one reward function from the responses that it is to score."""

    reward: RewardFunction
    signature: Signature
    config: RewardConfig

    @property
    def is_trl(self) -> bool:
        return has_trl_signature(self.signature, self.config.reward_scope)

    @property
    def scope(self) -> Scope:
        """What one call scores. TRL gives a function all of a step's responses, and some compare them."""
        if self.is_trl and self.config.reward_scope == "response":
            return "batch"
        return self.config.reward_scope

    def call_for(self, exchanges: Sequence[Exchange], columns: Collection[str] = ()) -> Call:
        """Return the call that scores these responses. Raise UserError if a row lacks what the function requires.

        `columns` are those of the whole data set. As in TRL, a function of its kind gets None where a row lacks one.
        """
        self._check_options()
        rows = []
        for exchange in exchanges:
            offered = self._offered_to_trl(exchange, columns) if self.is_trl else self._offered(exchange)
            rows.append(self._wanted(offered, exchange.task))
        if self.scope == "response":
            return Call(rows[0], size=None, is_trl=False)
        names = dict.fromkeys(name for row in rows for name in row)
        return Call({name: [row.get(name) for row in rows] for name in names}, len(rows), self.is_trl)

    def _check_options(self) -> None:
        names = self.signature.names
        for option in self.config.reward_kwargs:
            if not (self.signature.takes_kwargs or option in names):
                raise UserError(f"{self.reward} does not take reward_kwargs.{option}, only: {', '.join(names)}.")
            if option.removesuffix("s") in ("response", "solution_str") or (self.is_trl and option == "completions"):
                raise UserError(f"reward_kwargs.{option} would hide the response from the reward. Rename it.")

    def _wanted(self, offered: dict[str, Any], task: Task) -> dict[str, Any]:
        """Return those of the offered values that the function takes, so that no others are sent to its process."""
        given_otherwise = {*self.config.reward_kwargs, *(TRL_LOGGERS if self.is_trl else ())}
        for name in self.signature.required:
            if name not in offered and name not in given_otherwise:
                raise UserError(
                    f"{self.reward} asks for `{name}`, which {task.location} lacks. "
                    f"Its columns are: {', '.join(task.row)}. {self._remedy(name)}."
                )
        return {
            name: value
            for name, value in offered.items()
            if (self.signature.takes_kwargs or name in self.signature.names) and name not in given_otherwise
        }

    def _offered_to_trl(self, exchange: Exchange, columns: Collection[str]) -> dict[str, Any]:
        """Return all that a function of TRL's kind can ask for about one response."""
        if not (self.signature.takes_kwargs or "completion_ids" in self.signature.names):
            exchange = exchange._replace(ids=None)  # a list of them is large
        return dict.fromkeys(columns) | trl_arguments(exchange)

    def _offered(self, exchange: Exchange) -> dict[str, Any]:
        """Return all that a function can ask for about one response."""
        task = exchange.task
        names = self.signature.names
        takes_lists = self.scope != "response"

        verl_defaults = {"data_source": task.dataset, "extra_info": {}, "ground_truth": task.answer}
        about_the_task = {"prompt": task.question, "messages": task.messages or None, "answer": task.answer}
        offered = verl_defaults | task.row | about_the_task
        for name in (*about_the_task, "ground_truth"):
            if offered[name] is None:
                del offered[name]
        offered["response"] = exchange.reply["response"]
        offered |= self._reply_parts(exchange)
        offered["solution_str"] = without_markers(exchange.text)

        # The rest are large, so `**kwargs` does not get them.
        if "transcript" in names or (takes_lists and "transcripts" in names):
            offered["transcript"] = exchange.transcript
        if exchange.ids is not None and "response_ids" in names:
            offered["response_ids"] = np.asarray(exchange.ids).tolist()
        if exchange.ids is not None and "response_tokens" in names:
            offered["response_tokens"] = [exchange.spell(int(token)) for token in exchange.ids]

        if takes_lists:
            offered |= {f"{name}s": offered[name] for name in _HAVE_PLURALS if name in offered}
        return offered

    def _reply_parts(self, exchange: Exchange) -> dict[str, Any]:
        """Return the reply's reasoning and content. Columns have those names too, so each also has a longer one."""
        task = exchange.task
        asked_for = set(self.signature.names) - self.config.reward_kwargs.keys()
        parts = {}
        for name, key in _REPLY_PARTS.items():
            text = exchange.reply.get(key, "")
            if name not in task.row or not self.reward.code:
                parts[name] = text
            elif {name, f"{name}s"} & asked_for:
                raise UserError(
                    f"{self.reward} asks for `{name}`, which is both a part of the response and a column of "
                    f"{task.location}. Name the parameter `response_{name}` or `row_{name}`."
                )
            if f"response_{name}" in self.signature.names:
                parts[f"response_{name}"] = text
            if f"row_{name}" in self.signature.names and name in task.row:
                parts[f"row_{name}"] = task.row[name]
        return parts

    def _remedy(self, name: str) -> str:
        if name == "completion_ids":
            return "Only a reward of sampled responses gets their tokens"
        if self.is_trl and name in ("trainer_state", "environments"):
            return "That is an object of TRL's trainer, which a run here does not have"
        if self.scope == "response" and name.endswith("s") and name[:-1] in _HAVE_PLURALS:
            return "To score several responses in one call, set reward_scope to group or batch"
        if not self.is_trl and name.removesuffix("s") in ("answer", "ground_truth"):
            return "Name the answer's column with data.answer_key (for `nemo-rl score`, --answer-key)"
        return "Add that column, give the parameter a default, or set it in reward_kwargs"
