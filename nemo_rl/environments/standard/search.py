"""Questions whose answers must be looked up, in a local BM25 index or at a retrieval server."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterator
from itertools import chain
from typing import Any

from nemo_rl.data.disk_list import DiskList
from nemo_rl.data.sources import open_source
from nemo_rl.data.task import Message, Task
from nemo_rl.environments.interface import Environment, Transition
from nemo_rl.environments.services import Services
from nemo_rl.environments.standard.reading import between, instructed, require_answer
from nemo_rl.environments.text_match import matches
from nemo_rl.environments.tools.standard import Interpreter
from nemo_rl.errors import UserError

log = logging.getLogger("nemo_rl")

Retriever = Callable[[str], Awaitable[list[str]]]

_WORD = r"(?u)\b\w+\b"  # bm25s would skip single letters and digits


class Search(Environment):
    """The policy calls the tool `search` as often as it likes, and its final answer is matched with the row's."""

    def __init__(self, services: Services) -> None:
        self._options = services.options.search
        self._retrieve = services.shared(_server_retriever if self._options.url else _bm25_retriever)
        self.tools = [self.search]

    def prepare(self, task: Task) -> Task:
        require_answer(task, "search")
        return instructed(task, "Give a short final answer between <answer> and </answer>.")

    async def search(self, query: str) -> str:
        """Find the documents that best match a query."""
        if self._options.log_requests:
            log.warning("Search for %r", query)
        documents = await self._retrieve(query) if query.strip() else []
        return "\n\n".join(f"[{rank}] {text}" for rank, text in enumerate(documents, 1)) or "Nothing was found."

    async def step(self, message: Message) -> Transition:
        expected = self.task.answer
        if isinstance(expected, dict):  # as in Search-R1's rows
            expected = expected.get("target", expected)
        answer = between(message["content"], "answer") or message["content"]
        return Transition(float(matches(answer, expected, normalize=True)), done=True)


class SearchWithCode(Search):
    """Like `Search`, with the tool `python` as well."""

    def __init__(self, services: Services) -> None:
        super().__init__(services)
        self.tools = [*self.tools, Interpreter(services.sandbox).python]


def _server_retriever(services: Services) -> Retriever:
    """Return a function that asks the server at `search.url`, which speaks Search-R1's protocol."""
    options = services.options.search

    def read(reply: Any) -> list[str]:
        return [str(hit["document"]["contents"]) for hit in reply["result"][0]]

    async def retrieve(query: str) -> list[str]:
        # Search-R1's server reads `queries`, and SkyRL's copy of it `query`.
        body = {"query": query, "queries": [query], "topk": options.top_k, "return_scores": True}
        return await services.remote.post(f"{services.key}.search.url", str(options.url), body, read)

    services.background.try_out(retrieve("trial"))
    return retrieve


def _bm25_retriever(services: Services) -> Retriever:
    """Index `search.corpus`, and return a function that searches it."""
    import bm25s

    options = services.options.search
    key = f"{services.key}.search.corpus"
    name = services.require(options.corpus, "search.corpus", "search, unless search.url is set")
    try:
        documents = DiskList(_documents(name))
    except UserError as error:
        raise UserError(f"{key}: {error}") from error
    if not documents:
        raise UserError(f"{key}: {name} has no documents")
    index = bm25s.BM25()
    settings = {"token_pattern": _WORD, "stopwords": None, "show_progress": False}
    index.index(bm25s.tokenize(documents, **settings), show_progress=False)

    def find(query: str) -> list[str]:
        words = bm25s.tokenize(query, return_ids=False, **settings)
        if not words[0]:
            return []
        places, scores = index.retrieve(words, k=min(options.top_k, len(documents)), show_progress=False)
        return [documents[place] for place, score in zip(places[0], scores[0], strict=True) if score > 0]

    return lambda query: services.background.wait_for(asyncio.to_thread(find, query))


def _documents(name: str) -> Iterator[str]:
    """Yield the text of every row in every split of a corpus."""
    source = open_source(name)
    for row in chain(source.rows, *source.splits.values()):
        values = {key.lower(): value for key, value in row.values.items()}
        if not values.keys() & {"contents", "text"}:
            raise UserError(f"{row.location} has no `contents` and no `text`, only: {', '.join(row.values)}")
        if text := values.get("contents") or values.get("text"):
            yield f"{values['title']}\n{text}" if values.get("title") else str(text)
