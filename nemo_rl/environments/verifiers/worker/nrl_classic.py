"""Playing an environment that has a `load_environment` and a rubric, as verifiers runs them up to 0.3."""

import logging
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from contextvars import ContextVar
from types import ModuleType
from typing import Any

import httpx
import openai
import verifiers as vf
from nrl_common import NO_ADDRESS, ONLY_ONE_ROLE, as_row, is_of_a_service
from nrl_worker import LIMIT_REACHED, Failure, Json, Refusal, describe
from verifiers.clients import OpenAIChatCompletionsClient

_OF_THE_POLICY = (vf.EmptyModelResponseError, vf.ToolError)

_reward_errors: ContextVar[list[BaseException]] = ContextVar("reward_errors")  # of the current episode


class _RewardErrors(logging.Handler):
    """Notes what a reward function has raised. A rubric logs that in its `except` clause, and then counts it as 0."""

    def emit(self, record: logging.LogRecord) -> None:
        if error := sys.exc_info()[1]:
            _reward_errors.get([]).append(error)


class _Policy(OpenAIChatCompletionsClient):
    """The client of one episode."""

    replies = 0

    async def get_native_response(self, *args: Any, **kwargs: Any) -> Any:
        try:
            response = await super().get_native_response(*args, **kwargs)
        except openai.BadRequestError as error:
            if LIMIT_REACHED in str(error):
                raise vf.OverlongPromptError from error  # on which verifiers ends the episode and scores it
            raise
        self.replies += 1
        return response


class ClassicPlayer:
    """Loads an environment, lists its rows and plays them."""

    def __init__(self, module: ModuleType, settings: Json) -> None:
        self._env = env = module.load_environment(**settings["args"])
        if not isinstance(env, vf.Environment):
            raise Refusal(f".id: `load_environment` returned a {type(env).__name__}, which is no Environment")
        for rubric in _rubrics(env):
            _check_rubric(rubric)
        datasets = {"train": env.build_dataset(), "test": env.build_eval_dataset()}
        self._datasets = {split: rows for split, rows in datasets.items() if rows is not None}
        if any(len(rows) and isinstance(rows[0]["prompt"], str) for rows in self._datasets.values()):
            raise Refusal(".id: its prompts are plain text to continue, and only chats can be played")
        self.description = {"sizes": {split: len(rows) for split, rows in self._datasets.items()}, "notices": []}
        logging.getLogger("verifiers.legacy.rubrics").addHandler(_RewardErrors(logging.ERROR))

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        """Keep one pool of connections for all episodes. A retry or a timeout here would sample a turn twice."""
        limits = httpx.Limits(max_connections=None)
        http = openai.DefaultAsyncHttpxClient(trust_env=False, limits=limits)
        async with openai.AsyncOpenAI(api_key="unset", max_retries=0, timeout=None, http_client=http) as self._openai:
            yield

    async def rows(self, split: str, start: int, stop: int) -> list[Json]:
        rows = self._datasets[split].select(range(start, stop))
        return [as_row(row["prompt"], row.get("answer"), [row.get("answer"), row.get("info")]) for row in rows]

    async def play(self, split: str, index: int, endpoint: Json) -> Json:
        errors: list[BaseException] = []
        _reward_errors.set(errors)
        policy = _Policy(self._openai.with_options(base_url=endpoint["base_url"], api_key=endpoint["api_key"]))
        state = await self._env._run_rollout_state(
            self._datasets[split][index], policy, endpoint["model"], dict(self._env.sampling_args)
        )
        error = state.get("error")
        if error and (is_of_a_service(error) or not isinstance(error, _OF_THE_POLICY)):
            raise Failure(describe(error))
        for reward_error in filter(is_of_a_service, errors):
            raise Failure(f"a reward function raised {describe(reward_error)}")
        # verifiers drops an empty reply from its trajectory.
        if policy.replies > len(state["trajectory"]) + isinstance(error, vf.EmptyModelResponseError):
            raise Refusal(f".id: it also calls the policy outside its turns, as a judge perhaps. {ONLY_ONE_ROLE}")
        counts = {"forfeited": float(error is not None), "reward_errors": len(errors)}
        return {"reward": state["reward"], "metrics": state["metrics"] | counts}


def _rubrics(owner: Any) -> Iterator[Any]:
    """Yield the rubrics of an environment or a rubric, with those of its members if it is a group."""
    if isinstance(owner, vf.Environment):
        members = [owner.rubric, *getattr(owner, "envs", ())]
    else:
        yield owner
        members = getattr(owner, "rubrics", [])
    for member in members:
        yield from _rubrics(member)


def _check_rubric(rubric: Any) -> None:
    if names := [function.__name__ for function in rubric._get_group_reward_funcs()]:
        raise Refusal(
            f".id: its reward `{names[0]}` scores a whole group, and verifiers plays one episode at a time here. "
            "Take it out of the rubric, and add it as a `reward` with reward_scope=group."
        )
    judge = getattr(rubric, "judge_client", None)
    if str(getattr(judge, "base_url", "")).startswith(NO_ADDRESS):
        raise Refusal(".id: its judge has no address. Give it one in `args`, or set the variable OPENAI_BASE_URL.")
