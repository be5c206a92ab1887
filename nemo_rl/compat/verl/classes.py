"""Adapters that call data sets, samplers, rewards and tools written for verl in the way that verl calls them.

The user's classes must not import verl itself.
"""

import inspect
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import cache
from typing import Any

from omegaconf import OmegaConf

from nemo_rl.compat.verl.scorers import gsm8k
from nemo_rl.data.task import Task
from nemo_rl.errors import UserError
from nemo_rl.user_code import UserCode
from nemo_rl.user_options import call_by_name, parameters

_TOKEN_COLUMNS = ("input_ids", "attention_mask", "position_ids", "labels", "raw_prompt_ids", "dummy_tensor")


def dataset(path: str, tokenizer: Any, cls: str, section: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield the rows of a verl data set class. `section` is verl's `data` section, which the class gets as `config`."""
    code = UserCode.read(cls, "data.dataset_kwargs.cls")
    config = OmegaConf.create(section)
    with code.blamed("data.dataset_kwargs.cls"):
        rows = _instantiate(code, data_files=[path], tokenizer=tokenizer, processor=None, config=config, max_samples=-1)
        for index in range(len(rows)):
            yield _row(rows[index], tokenizer, section["prompt_key"])


def _row(item: dict[str, Any], tokenizer: Any, prompt_key: str) -> dict[str, Any]:
    """Return an item of the class as a row with a `prompt`, and without its token columns."""
    row = {name: value.tolist() if hasattr(value, "tolist") else value for name, value in item.items()}
    prompt = row.pop("raw_prompt", None) or row.get(prompt_key)
    if not prompt:
        tokens = row["input_ids"]
        mask = row.get("attention_mask") or ()
        if len(mask) == len(tokens):
            tokens = [token for token, is_real in zip(tokens, mask, strict=True) if is_real]
        if set(tokens[1:]) & set(tokenizer.all_special_ids):
            raise UserError("its `input_ids` hold a chat template's tokens. Return the messages as `raw_prompt`.")
        prompt = tokenizer.decode(tokens, skip_special_tokens=True)
    return {name: value for name, value in row.items() if name not in _TOKEN_COLUMNS} | {"prompt": prompt}


class Sampler:
    """Wraps a verl sampler class as a `data.sampler`."""

    def __init__(self, data_source: Sequence[dict[str, Any]], cls: str, section: dict[str, Any]) -> None:
        self._sampler = _instantiate(
            UserCode.read(cls, "data.sampler_kwargs.cls"),
            data_source=data_source,
            data_config=OmegaConf.create(section),
        )
        self._num_rows = len(data_source)
        if hasattr(self._sampler, "update") and len(parameters(self._sampler.update)) != 2:
            raise UserError(
                f"{cls}: its `update` takes a batch of verl's; docs/from_verl.md#samplers shows its rewrite"
            )

    def __iter__(self) -> Iterator[int]:
        return iter(self._sampler)

    def __len__(self) -> int:
        return len(self._sampler) if hasattr(self._sampler, "__len__") else self._num_rows

    def update(self, rows: list[int], rewards: list[float]) -> None:
        if hasattr(self._sampler, "update"):
            metrics = {row: {"reward": reward, "loss": -reward} for row, reward in zip(rows, rewards, strict=True)}
            self._sampler.update(rows, metrics)


def tool(cls: str, config: dict[str, Any], schema: dict[str, Any]) -> Callable[..., Awaitable[str]]:
    """Wrap a verl tool class as a function.

    Each call creates, executes and releases an instance. As in verl, the reward that it returns is not trained on.
    """
    tool_schema = OmegaConf.create({"type": "function", "function": schema})
    verl_tool = _instantiate(UserCode.read(cls, "tools"), config=config, tool_schema=tool_schema)

    async def call(task: Task, **arguments: Any) -> str:
        extra_info = task.row.get("extra_info") or {}
        row_kwargs = (extra_info.get("tools_kwargs") or {}).get(schema["name"]) or {}
        instance = None
        if hasattr(verl_tool, "create"):
            created = await _awaited(verl_tool.create(create_kwargs=row_kwargs.get("create_kwargs") or {}))
            instance = _first(created)
        try:
            response = _first(await _awaited(verl_tool.execute(instance, arguments)))
        finally:
            if hasattr(verl_tool, "release"):
                await _awaited(verl_tool.release(instance))
        return getattr(response, "text", response)

    return call


async def with_experiment_name(
    data_source: str,
    solution_str: str,
    ground_truth: Any,
    extra_info: dict[str, Any],
    function: str,
    experiment_name: str,
) -> Any:
    """Call a reward function as verl's `gdpo` manager does, with the run's name in its `extra_info`."""
    inputs = {"data_source": data_source, "solution_str": solution_str, "ground_truth": ground_truth}
    inputs["extra_info"] = extra_info | {"experiment_name": experiment_name}
    return await _awaited(call_by_name(_reward_function(function), inputs, fill_kwargs=True))


@cache
def _reward_function(reference: str) -> Callable[..., Any]:
    return UserCode.read(reference, "env.reward_kwargs.function").load()


class Gsm8kTool:
    """Stands in for verl's tool that tells the policy whether an answer is right. Its instance is the right answer."""

    def create(self, create_kwargs: dict[str, Any]) -> Any:
        return create_kwargs.get("ground_truth")

    def execute(self, instance: Any, arguments: dict[str, Any]) -> str:
        answer = "#### " + str(arguments.get("answer", "")).removeprefix("#### ")
        return f"Current parsed {answer=} reward={gsm8k(answer, instance)}"


def _instantiate(code: UserCode, **offered: Any) -> Any:
    """Create the user's class, with those of the offered arguments that it takes."""
    return call_by_name(code.load(), offered, fill_kwargs=True)


def _first(result: Any) -> Any:
    return result[0] if isinstance(result, tuple) else result


async def _awaited(result: Any) -> Any:
    return await result if inspect.isawaitable(result) else result
