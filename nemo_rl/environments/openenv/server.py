"""What an OpenEnv server says of itself before the run: its actions, its tools and its tasks."""

import re
from collections.abc import Iterator
from operator import itemgetter
from typing import Any
from urllib.parse import quote

from nemo_rl.data.files import RawRow
from nemo_rl.data.questions import stable_hash
from nemo_rl.data.sources import Source
from nemo_rl.data.task import Task, Tool
from nemo_rl.environments.openenv.actions import ActionForm, Json
from nemo_rl.environments.openenv.sessions import Places, Session
from nemo_rl.environments.remote import NoSuchRoute, Retrier
from nemo_rl.environments.services import Services
from nemo_rl.errors import UserError

# In the prompt of one of the server's own tasks. It differs between tasks, as their real prompts do.
PLACEHOLDER = re.compile(r"<the server's first observation, for [^<>]*>")
_TEST_SEEDS = range(200)
_TRAIN_SEEDS = range(200, 10_200)


class Server:
    """The server at `openenv.url`, which all of a run's episodes share."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._options = services.options.openenv
        self.key = f"{services.key}.openenv"
        self._url = str(self._options.url).rstrip("/")
        self._places = Places(services.options.remote.max_concurrent)
        self._retrier = Retrier(f"{self.key}.url", services.options.remote)
        self.form, observation_fields = services.background.try_out(self._get("schema", _read_schemas))
        self.tools = self._list_tools() if self.form.takes_calls else []
        for key in self._options.observation_keys or ():
            if not self.tools and key.partition(".")[0] not in observation_fields:
                listed = ", ".join(observation_fields)
                raise UserError(f"{self.key}.observation_keys: an observation has no `{key}`, only: {listed}")

    def session(self) -> Session:
        """Return a session that is not open yet."""
        return Session(self._services, self._places, self._retrier)

    def ask_once(self, kind: str, data: Json) -> Json:
        """Before the run, send one message in a session of its own, and return the observation."""

        async def ask() -> Json:
            session = self.session()
            try:
                return await session.open(kind, data)
            finally:
                await session.close()

        return self._services.background.try_out(ask())["observation"]

    def reset_arguments(self, task: Task) -> Json:
        """Return the arguments of `reset` for a row. They depend on it alone, so its group shares one task."""
        row = task.row
        arguments = {"seed": stable_hash([task.messages, row]) % 2**31} | self._options.reset
        if row.get("seed") is not None:
            if not re.fullmatch(r"[0-9]{1,19}", str(row["seed"])):
                raise UserError(f"{task.location}: `seed` must be a whole number from 0, not {row['seed']!r:.60}")
            arguments["seed"] = int(row["seed"])
        if match := re.fullmatch(r"(.+)/([0-9]+)", str(row.get("openenv_id"))):
            arguments |= {"split": match[1], "index": int(match[2])}
        own = row.get("reset") or {}
        if not isinstance(own, dict):
            raise UserError(f"{task.location}: `reset` must be an object of arguments, not {own!r:.60}")
        # Arrow gives each row the keys of all rows.
        return arguments | {name: value for name, value in own.items() if value is not None}

    def tasks(self) -> Source:
        """Return the splits that the server lists, or else a range of seeds to train on and another to test on."""
        if "seed" in self._options.reset:
            raise UserError(f"each of the server's tasks has its own seed, so remove {self.key}.reset.seed")
        sizes = self._services.background.try_out(self._split_sizes())
        if sizes:
            return Source(splits={split: _listed_rows(split, size) for split, size in sizes.items()})
        return Source(splits={"train": map(_seed_row, _TRAIN_SEEDS), "test": map(_seed_row, _TEST_SEEDS)})

    def _list_tools(self) -> list[Tool]:
        tools = []
        for tool in self.ask_once("step", {"type": "list_tools"}).get("tools", ()):
            function = {"name": tool["name"], "description": tool["description"], "parameters": tool["input_schema"]}
            tools.append({"type": "function", "function": function})
        if not tools:
            raise UserError(f"{self.key}.url: the server's actions are tool calls, and it lists no tools")
        return tools

    async def _split_sizes(self) -> dict[str, int]:
        """Return the number of tasks in each split, if the server has OpenEnv's task API."""
        try:
            name = quote(await self._get("list_environments", itemgetter(0)), safe="")
            splits = await self._get(f"{name}/splits", lambda reply: [split["name"] for split in reply])
        except NoSuchRoute:
            return {}
        sizes = {}
        for split in splits:
            sizes[split] = await self._services.remote.post(
                f"{self.key}.url",
                f"{self._url}/{name}/num_tasks",
                {"split": split},
                lambda reply: int(reply["num_tasks"]),
                token=self._options.api_key,
            )
        return sizes

    async def _get(self, route: str, read: Any) -> Any:
        return await self._services.remote.get(f"{self.key}.url", f"{self._url}/{route}", read, self._options.api_key)


def _read_schemas(reply: Json) -> tuple[ActionForm, list[str]]:
    """Return the form of an action, and the names of an observation's fields."""
    fields = [name for name in reply["observation"]["properties"] if name not in ("reward", "done")]
    return ActionForm(reply["action"]), fields


def _seed_row(seed: int) -> RawRow:
    return RawRow({"prompt": f"<the server's first observation, for seed {seed}>", "seed": seed}, f"seed {seed}")


def _listed_rows(split: str, size: int) -> Iterator[RawRow]:
    for index in range(size):
        name = f"{split}/{index}"
        prompt = f"<the server's first observation, for task {quote(name)}>"
        yield RawRow({"prompt": prompt, "seed": index, "openenv_id": name}, f"task {name}")
