"""Score a file of responses with a reward, without loading a model."""

import argparse
import json
import math
import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nemo_rl.errors import UserError

if TYPE_CHECKING:
    from nemo_rl.data.task import Message, Task
    from nemo_rl.environments.interface import Score
    from nemo_rl.environments.reward_pool import RewardPool

_ROWS_AT_A_TIME = 32


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", type=Path, help="JSONL, JSON, CSV or Parquet rows with a response and, usually, an answer"
    )
    parser.add_argument("--reward", default="math", help="`math` (the default), or your function as PATH.py:NAME")
    parser.add_argument("--reward-kwargs", type=_json_object, default={}, metavar="JSON", help="the reward's arguments")
    parser.add_argument("--timeout", type=_seconds, help="seconds after which a call is killed and scores 0")
    parser.add_argument("--response-key", default="response", metavar="KEY", help="the column with the response")
    parser.add_argument("--answer-key", metavar="KEY", help="the column with the answer, if its name is unusual")


def run(args: argparse.Namespace) -> None:
    import asyncio

    from nemo_rl.config.environment import RewardConfig
    from nemo_rl.environments.reward_pool import RewardPool

    timeout = {"reward_timeout": args.timeout} if args.timeout else {}
    with RewardPool(RewardConfig(reward=args.reward, reward_kwargs=args.reward_kwargs, **timeout)) as pool:
        scores = asyncio.run(_print_scores(pool, _read(args)))
    mean = sum(score.value for score in scores) / len(scores)
    timeouts = sum(score.metrics["reward_timeouts"] for score in scores)
    retries = sum(score.metrics["reward_retries"] for score in scores)
    print(f"rows {len(scores)}, mean reward {mean:.4f}, timeouts {timeouts:g}, retries {retries:g}", file=sys.stderr)


def _read(args: argparse.Namespace) -> Iterator[tuple["Task", "Message"]]:
    """Yield each row of the file as a task and the reply to score."""
    from nemo_rl.config.data import DataConfig
    from nemo_rl.data.columns import lookup
    from nemo_rl.data.files import RawRow, read_file
    from nemo_rl.data.media_files import parts_as_text
    from nemo_rl.data.parsing import RowParser, find_messages
    from nemo_rl.data.task import Task
    from nemo_rl.environments.interface import as_reply

    shapes = RowParser(DataConfig(answer_key=args.answer_key), is_vision_model=False)
    for row in shapes.survey(read_file(args.file)):
        response = lookup(row, args.response_key)
        if not isinstance(response, str):
            raise UserError(f"{row.location}: column {args.response_key!r} must be text, not {response!r:.60}.")
        as_text = RawRow({name: parts_as_text(value) for name, value in row.values.items()}, row.location)
        answer = shapes.stated_answer(as_text)
        messages = find_messages(as_text, None) or []
        task = Task(messages, answer, row=row.values, dataset=args.file.stem, location=row.location)
        yield task, as_reply(response)


async def _print_scores(pool: "RewardPool", rows: Iterator[tuple["Task", "Message"]]) -> list["Score"]:
    """Print each row with its score as a line of JSON, in the file's order, and return the scores."""
    import asyncio

    scores = []
    while chunk := list(islice(rows, _ROWS_AT_A_TIME)):
        results = await asyncio.gather(*(pool.score(*row) for row in chunk), return_exceptions=True)
        for (task, _), score in zip(chunk, results, strict=True):
            if isinstance(score, BaseException):  # report the file's first failure, which need not be the earliest
                raise score
            extras = {key: value for key, value in score.metrics.items() if value or key.startswith("reward/")}
            print(json.dumps(task.row | {"reward": score.value} | extras, default=str))
            scores.append(score)
    return scores


def _json_object(text: str) -> dict[str, Any]:
    with suppress(ValueError):
        value = json.loads(text)
        if isinstance(value, dict):
            return value
    raise argparse.ArgumentTypeError(f"{text} is not a JSON object")


def _seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text} is not a positive number")
