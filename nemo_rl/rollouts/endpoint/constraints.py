"""What `tool_choice`, `parallel_tool_calls` and `response_format` fix of a reply."""

from dataclasses import replace
from itertools import takewhile

from nemo_rl.data.chat import probes
from nemo_rl.data.chat.turns import write_turn
from nemo_rl.data.template import Template
from nemo_rl.rollouts.dialogue import Prompt
from nemo_rl.rollouts.endpoint.bodies import ChatBody
from nemo_rl.rollouts.episode_builder import Stage
from nemo_rl.rollouts.reply import UNCONSTRAINED, Constraint


def constraint_for(body: ChatBody, prompt: Prompt, stage: Stage) -> Constraint:
    """Return the tokens to force into a reply to this request, and where to end it."""
    template = stage.renderer.template
    if not prompt.tools:
        if body.response_format.wants_an_object:
            return _beginning_like(_json_examples(template, prompt), template, prompt)
        return UNCONSTRAINED

    constraint = UNCONSTRAINED
    if body.must_call:
        allowed = [tool for tool in prompt.tools if body.named_function in (None, tool["function"]["name"])]
        constraint = _beginning_like(stage.replies.examples(allowed, prompt.variables), template, prompt)
    if not body.allows_one_call:
        return constraint

    def has_ended_a_call(tokens: list[int]) -> bool:
        """The closing mark also occurs in reasoning about a call, and within an argument."""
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


def _beginning_like(examples: list[str], template: Template, prompt: Prompt) -> Constraint:
    """Force the tokens that all these replies begin with. A policy that reasons does so first.

    They are compared as tokens, since a text that stops within a token is one that the policy has never continued.
    """
    cue, marks = prompt.context.text, template.form.marks
    if marks.closer_is_shared and not template.form.opens_reasoning(cue):  # a channel, which the policy need not use
        return Constraint(_shared_tokens(template, cue, examples))
    answers = [example.rpartition(marks.closer)[2] for example in examples]
    if template.form.opens_reasoning(cue):
        return Constraint(after_reasoning=_shared_tokens(template, marks.closer, answers))
    space, opener, _ = examples[0].partition(marks.opener)
    if opener and not cue.rstrip().endswith(marks.closer):  # as in Qwen3's template, where the policy writes both tags
        start = tuple(template.encode_after(cue, space + opener))
        return Constraint(start, after_reasoning=_shared_tokens(template, marks.closer, answers))
    return Constraint(_shared_tokens(template, cue, examples))


def _shared_tokens(template: Template, before: str, texts: list[str]) -> tuple[int, ...]:
    columns = zip(*(template.encode_after(before, text) for text in texts), strict=False)
    return tuple(column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns))
