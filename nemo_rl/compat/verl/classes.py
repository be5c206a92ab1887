"""Data sets, samplers and tools that were written for verl without importing it, called as verl calls them."""

import inspect
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any

from omegaconf import OmegaConf

from nemo_rl.compat.verl.scorers import gsm8k
from nemo_rl.data.task import Task
from nemo_rl.errors import UserError
from nemo_rl.user_code import UserCode
from nemo_rl.user_options import parameters, takes_any

_TOKEN_COLUMNS = ("input_ids", "attention_mask", "position_ids", "labels", "raw_prompt_ids", "dummy_tensor")


def dataset(path: str, tokenizer: Any, cls: str, section: dict[str, Any]) -> Iterator[dict[str, Any]]:
    code, config = UserCode.read(cls, "data.dataset_kwargs.cls"), OmegaConf.create(section)
    with code.blamed("data.dataset_kwargs.cls"):
        rows = _built(code, data_files=[path], tokenizer=tokenizer, processor=None, config=config, max_samples=-1)
        for index in range(len(rows)):
            yield _row(rows[index], tokenizer, section["prompt_key"])


def _row(item: dict[str, Any], tokenizer: Any, prompt_key: str) -> dict[str, Any]:
    row = {name: value.tolist() if hasattr(value, "tolist") else value for name, value in item.items()}
    if not (prompt := row.pop("raw_prompt", None) or row.get(prompt_key)):
        mask = row.get("attention_mask") or ()
        tokens = (
            [t for t, m in zip(row["input_ids"], mask, strict=True) if m]
            if len(mask) == len(row["input_ids"])
            else row["input_ids"]
        )
        if set(tokens[1:]) & set(tokenizer.all_special_ids):
            raise UserError("its `input_ids` hold a chat template's tokens. Return the messages as `raw_prompt`.")
        prompt = tokenizer.decode(tokens, skip_special_tokens=True)
    return {name: value for name, value in row.items() if name not in _TOKEN_COLUMNS} | {"prompt": prompt}


class Sampler:
    def __init__(self, data_source: Sequence[dict[str, Any]], cls: str, section: dict[str, Any]) -> None:
        self._own = _built(
            UserCode.read(cls, "data.sampler_kwargs.cls"),
            data_source=data_source,
            data_config=OmegaConf.create(section),
        )
        self._rows = len(data_source)
        if hasattr(self._own, "update") and len(parameters(self._own.update)) != 2:
            raise UserError(
                f"{cls}: its `update` takes a batch of verl's; docs/from_verl.md#samplers shows its rewrite"
            )

    def __iter__(self) -> Iterator[int]:
        return iter(self._own)

    def __len__(self) -> int:
        return len(self._own) if hasattr(self._own, "__len__") else self._rows

    def update(self, rows: list[int], rewards: list[float]) -> None:
        if hasattr(self._own, "update"):
            self._own.update(
                rows, {row: {"reward": reward, "loss": -reward} for row, reward in zip(rows, rewards, strict=True)}
            )


def tool(cls: str, config: dict[str, Any], schema: dict[str, Any]) -> Callable[..., Awaitable[str]]:
    """Each call has an instance of its own. As in verl, the reward that it returns is not trained on."""
    whole = OmegaConf.create({"type": "function", "function": schema})
    own = _built(UserCode.read(cls, "tools"), config=config, tool_schema=whole)

    async def call(task: Task, **arguments: Any) -> str:
        given = ((task.row.get("extra_info") or {}).get("tools_kwargs") or {}).get(schema["name"]) or {}
        instance = (
            await _awaited(own.create(create_kwargs=given.get("create_kwargs") or {}))
            if hasattr(own, "create")
            else None
        )
        instance = _first(instance)
        try:
            response = _first(await _awaited(own.execute(instance, arguments)))
        finally:
            if hasattr(own, "release"):
                await _awaited(own.release(instance))
        return getattr(response, "text", response)

    return call


class Gsm8kTool:
    """It tells the policy whether an answer is right. The instance is the right one."""

    def create(self, create_kwargs: dict[str, Any]) -> Any:
        return create_kwargs.get("ground_truth")

    def execute(self, instance: Any, arguments: dict[str, Any]) -> str:
        answer = "#### " + str(arguments.get("answer", "")).removeprefix("#### ")
        return f"Current parsed {answer=} reward={gsm8k(answer, instance)}"


def _built(code: UserCode, **offered: Any) -> Any:
    cls = code.load()
    return cls(**{name: value for name, value in offered.items() if takes_any(cls) or name in parameters(cls)})


def _first(result: Any) -> Any:
    return result[0] if isinstance(result, tuple) else result


async def _awaited(result: Any) -> Any:
    return await result if inspect.isawaitable(result) else result
