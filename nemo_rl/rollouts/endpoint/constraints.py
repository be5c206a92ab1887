"""How `tool_choice`, `parallel_tool_calls` and `response_format` constrain a reply."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

from nemo_rl.data.chat import probes
from nemo_rl.data.chat.turns import write_turn
from nemo_rl.data.template import Template
from nemo_rl.rollouts.dialogue import Prompt
from nemo_rl.rollouts.endpoint.bodies import ChatBody
from nemo_rl.rollouts.episode_builder import RolloutContext
from nemo_rl.rollouts.reply import UNCONSTRAINED, Constraint


def constraint_for(body: ChatBody, prompt: Prompt, stage: RolloutContext) -> Constraint:
    """Return the tokens to force into a reply to this request, and where to end it."""
    template = stage.renderer.template
    if not prompt.tools:
        if body.response_format.wants_an_object:
            return _force_common_opening(_json_examples(template, prompt), template, prompt)
        return UNCONSTRAINED

    constraint = UNCONSTRAINED
    if body.must_call:
        allowed = [tool for tool in prompt.tools if body.named_function in (None, tool["function"]["name"])]
        constraint = _force_common_opening(stage.replies.examples(allowed, prompt.variables), template, prompt)
    if not body.allows_one_call:
        return constraint

    def has_ended_a_call(tokens: Sequence[int]) -> bool:
        """Return whether the closing mark has ended a call. It also occurs in reasoning, and within arguments."""
        text = template.decode(tokens)
        if not template.form.split(text, prompt.context.text).is_finished:
            return False
        if text.rstrip().endswith(f"\n{stage.replies.closing_mark}"):  # on its own line it ends even a malformed call
            return True
        message = stage.replies.read(text, prompt.context.text, prompt.tools or [], len(prompt.messages))
        return bool(message.get("tool_calls"))

    return replace(constraint, end_mark=stage.replies.closing_mark, is_complete=has_ended_a_call)


def _json_examples(template: Template, prompt: Prompt) -> list[str]:
    """Return two replies that have in common only that they are JSON objects."""
    answers = [{"role": "assistant", "content": content} for content in ('{"a": 1}', '{"b": 1}')]
    return [write_turn(template, [probes.ASKED, answer], variables=prompt.variables).reply for answer in answers]


def _force_common_opening(examples: list[str], template: Template, prompt: Prompt) -> Constraint:
    """Force the tokens that all these replies begin with. A policy that reasons does so first.

    They are compared as tokens, since a text that stops within a token is one that the policy has never continued.
    """
    prompt_text = prompt.context.text
    marks = template.form.marks
    # The template has a channel for reasoning, which the policy need not use.
    if marks.closer_is_shared and not template.form.opens_reasoning(prompt_text):
        return Constraint(_common_prefix(template, prompt_text, examples))
    answers = [example.rpartition(marks.closer)[2] for example in examples]
    if template.form.opens_reasoning(prompt_text):
        return Constraint(after_reasoning=_common_prefix(template, marks.closer, answers))
    space, opener, _ = examples[0].partition(marks.opener)
    # The policy writes both reasoning tags itself, as under Qwen3's template.
    if opener and not prompt_text.rstrip().endswith(marks.closer):
        start = tuple(template.encode_after(prompt_text, space + opener))
        return Constraint(start, after_reasoning=_common_prefix(template, marks.closer, answers))
    return Constraint(_common_prefix(template, prompt_text, examples))


def _common_prefix(template: Template, before: str, texts: list[str]) -> tuple[int, ...]:
    """Return the tokens that all these texts begin with, when each is tokenised after `before`."""
    columns = zip(*(template.encode_after(before, text) for text in texts), strict=False)
    return tuple(column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns))
