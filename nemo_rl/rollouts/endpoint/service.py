"""Answering a request, with the same engines that the run samples with."""

import asyncio
import secrets
import time
from array import array
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

from nemo_rl.config.environment import EpisodeConfig
from nemo_rl.data.messages import checked_text
from nemo_rl.data.prompts import rendering
from nemo_rl.environments.calling import gather_or_cancel
from nemo_rl.errors import UserError
from nemo_rl.models.generation.interface import Completion, Sampling
from nemo_rl.rollouts.dialogue import Context, Dialogue, Prompt
from nemo_rl.rollouts.endpoint.bodies import MAX_CHOICES, Body, ChatBody, TextBody
from nemo_rl.rollouts.endpoint.chats import read_messages, read_tools, read_variables
from nemo_rl.rollouts.endpoint.choices import Json, chat_choice, text_choice, token_fields
from nemo_rl.rollouts.endpoint.constraints import constraint_for
from nemo_rl.rollouts.endpoint.drafts import ChatDraft, TextDraft
from nemo_rl.rollouts.endpoint.streams import ChoiceStream, updates_of
from nemo_rl.rollouts.episode_builder import RolloutContext
from nemo_rl.rollouts.reply import UNCONSTRAINED, Constraint, Reply, ReplyListener, ReplySampler
from nemo_rl.seeds import derive_seed


class Session(Protocol):
    """What samples the replies of a request: a `RequestSession`, or the session of an agent's episode."""

    dialogue: Dialogue
    sampling: Sampling

    async def sample(
        self, prompt: Prompt, constraint: Constraint, body: Body, index: int, group: int, listener: ReplyListener | None
    ) -> Reply:
        """Sample the choice `index` of a request, for its prompt `group`.

        `listener` gets the reply while it grows, unless the reply might yet be discarded and sampled again.
        """


def check_room(constraint: Constraint, max_tokens: int) -> None:
    """Refuse a request whose forced tokens leave the policy none to sample."""
    if max_tokens <= len(constraint.start):
        raise UserError(
            f"max_tokens: the reply may have {max_tokens} tokens, and the opening that tool_choice or response_format "
            f"forces takes {len(constraint.start)}"
        )


class RequestSession:
    """The session of a request from outside the run, or of a terminal's chat. Its replies are not trained on."""

    def __init__(
        self, stage: RolloutContext, sampling: Sampling, seats: asyncio.Semaphore, *, weights_change: bool = True
    ) -> None:
        """`seats` limits the requests' samples in the engines, which must keep room for the run's own."""
        self._stage = stage
        self._seats = seats
        self._weights_change = weights_change
        self._seed = secrets.randbits(63)
        self.sampling = sampling
        self.dialogue = Dialogue(stage.renderer, stage.replies, EpisodeConfig())

    async def sample(
        self, prompt: Prompt, constraint: Constraint, body: Body, index: int, group: int, listener: ReplyListener | None
    ) -> Reply:
        stage = self._stage
        tokens = prompt.context.tokens
        sampling = body.sampling(self.sampling, stage.max_seq_len - len(tokens), stage.vocabulary)
        seed = derive_seed(self._seed if body.seed is None else body.seed, index)
        check_room(constraint, sampling.max_new_tokens)
        may_start_over = self._weights_change and bool(sampling.presence_penalty or sampling.frequency_penalty)
        is_followed = listener is not None and not may_start_over
        if is_followed:
            sampling = replace(sampling, streamed=True)

        def pass_on(unfinished: Completion) -> None:
            if listener and (reply := sampler.so_far(unfinished)):
                listener(reply)

        async def generate(context: Sequence[int], sampling: Sampling, seed: int) -> Completion:
            return await stage.generation.generate(
                context, sampling, seed, (self._seed, group), expendable=True, listener=pass_on if is_followed else None
            )

        sampler = ReplySampler(generate, stage.renderer.template, tokens, sampling, seed)
        async with self._seats:
            return await sampler.sample(constraint)


@dataclass(frozen=True)
class CompletionService:
    """Turns a request's body into OpenAI's response. `session` returns the session that samples for a request."""

    stage: RolloutContext
    model_name: str
    session: Callable[[], Session]

    async def reply(self, body: ChatBody | TextBody) -> Json:
        """Return the chat completion or the text completion that answers a request."""
        session = self.session()
        # A long prompt must not hold up the rollouts.
        prompts, constraint = await asyncio.to_thread(self._read, body, session)
        groups = _groups(body, prompts)
        replies = await gather_or_cancel(
            session.sample(prompts[group], constraint, body, index, group, None) for index, group in enumerate(groups)
        )
        choices = []
        for index, (group, reply) in enumerate(zip(groups, replies, strict=True)):
            choice = {"index": index} | self._choice(body, session, prompts[group], constraint, reply)
            if body.return_token_ids:
                choice["prompt_token_ids"] = prompts[group].context.tokens.tolist()
            choices.append(choice | token_fields(body, self.stage.renderer.template, reply))
        head = self._head(body, chat_kind="chat.completion")
        return head | _fingerprint(replies) | {"choices": choices, "usage": _usage(prompts, replies)}

    async def stream(self, body: ChatBody | TextBody) -> AsyncGenerator[Json, None]:
        """Yield the answer to a request as chunks, while it is sampled. Closing the generator stops the sampling."""
        session = self.session()
        prompts, constraint = await asyncio.to_thread(self._read, body, session)
        groups = _groups(body, prompts)
        samplers = [
            partial(session.sample, prompts[group], constraint, body, index, group)
            for index, group in enumerate(groups)
        ]
        streams = [self._choice_stream(body, session, prompts[group]) for group in groups]
        head = self._head(body, chat_kind="chat.completion.chunk")
        replies = []
        async with aclosing(updates_of(samplers)) as updates:
            async for index, reply, is_finished in updates:
                piece: Json | None
                if is_finished:
                    replies.append(reply)
                    choice = self._choice(body, session, prompts[groups[index]], constraint, reply)
                    piece = streams[index].finish(reply, choice)
                else:
                    piece = streams[index].advance(reply)
                if piece:
                    yield head | _fingerprint([reply]) | {"choices": [{"index": index} | piece]}
        if body.stream_options.get("include_usage"):
            yield head | _fingerprint(replies) | {"choices": [], "usage": _usage(prompts, replies)}

    def _head(self, body: ChatBody | TextBody, *, chat_kind: str) -> Json:
        """Return the fields that name a completion."""
        is_chat = isinstance(body, ChatBody)
        id_prefix = "chatcmpl" if is_chat else "cmpl"
        return {
            "id": f"{id_prefix}-{secrets.token_hex(12)}",
            "object": chat_kind if is_chat else "text_completion",
            "created": int(time.time()),
            "model": self.model_name,
        }

    def _read(self, body: ChatBody | TextBody, session: Session) -> tuple[list[Prompt], Constraint]:
        """Return the request's prompts, and the constraint on its replies."""
        if isinstance(body, TextBody):
            return self._text_prompts(body), UNCONSTRAINED
        template = self.stage.renderer.template
        messages = read_messages(body, template)
        tools = read_tools(body)
        variables = read_variables(body, template, with_tools=bool(tools))
        with rendering("messages or chat_template_kwargs" if variables else "messages"):
            if tools:
                self.stage.replies.require_calls()
            prompt = session.dialogue.prompt(messages, tools, variables)
            return [prompt], constraint_for(body, prompt, self.stage)

    def _text_prompts(self, body: TextBody) -> list[Prompt]:
        if len(body.prompts) * body.n > MAX_CHOICES:
            raise UserError(f"n: a request can have {MAX_CHOICES} choices over all its prompts")
        prompts = [self._encode(prompt) if isinstance(prompt, str) else prompt for prompt in body.prompts]
        if not all(prompt and max(prompt) < self.stage.vocabulary for prompt in prompts):
            raise UserError(f"prompt: it needs at least one token, and only tokens below {self.stage.vocabulary}")
        return [Prompt([], None, Context("", array("i", prompt))) for prompt in prompts]

    def _encode(self, text: str) -> list[int]:
        template = self.stage.renderer.template
        return template.opening_tokens + template.encode([checked_text(text, "prompt")])[0]

    def _choice(
        self, body: ChatBody | TextBody, session: Session, prompt: Prompt, constraint: Constraint, reply: Reply
    ) -> Json:
        template = self.stage.renderer.template
        if isinstance(body, TextBody):
            return text_choice(body, template, reply)
        return chat_choice(body, template, session.dialogue, prompt, constraint, reply)

    def _choice_stream(self, body: ChatBody | TextBody, session: Session, prompt: Prompt) -> ChoiceStream:
        template = self.stage.renderer.template
        if isinstance(body, TextBody):
            return ChoiceStream(body, template, prompt, TextDraft(body, template))
        return ChoiceStream(body, template, prompt, ChatDraft(body, self.stage, session.dialogue, prompt))


def _groups(body: Body, prompts: list[Prompt]) -> list[int]:
    """Return the index of each choice's prompt."""
    return [group for group in range(len(prompts)) for _ in range(body.n)]


def _fingerprint(replies: list[Reply]) -> Json:
    return {"system_fingerprint": f"step_{min(reply.version for reply in replies)}"}


def _usage(prompts: list[Prompt], replies: list[Reply]) -> Json:
    prompt_tokens = sum(len(prompt.context.tokens) for prompt in prompts)
    completion_tokens = sum(len(reply.tokens) for reply in replies)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
    }
