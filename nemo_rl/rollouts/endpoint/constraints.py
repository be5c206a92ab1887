"""What `tool_choice`, `parallel_tool_calls` and `response_format` fix of a reply."""

from dataclasses import replace
from itertools import takewhile

from nemo_rl.data.reasoning import THINK_END, THINK_START, is_still_reasoning, starts_in_reasoning
from nemo_rl.data.template import Template
from nemo_rl.rollouts.attempt import Stage
from nemo_rl.rollouts.dialogue import Prompt
from nemo_rl.rollouts.endpoint.bodies import ChatBody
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
        constraint = _beginning_like(stage.calls.examples(allowed, prompt.variables), template, prompt)
    if not body.allows_one_call:
        return constraint

    def has_ended_a_call(tokens: list[int]) -> bool:
        """The closing mark also occurs in reasoning about a call, and within an argument."""
        text = template.decode(tokens)
        if is_still_reasoning(prompt.context.text, text):
            return False
        if text.rstrip().endswith(f"\n{stage.calls.closing_mark}"):  # on its own line it ends even a malformed call
            return True
        message = stage.calls.read(text, prompt.context.text, prompt.tools or [], len(prompt.messages))
        return bool(message.get("tool_calls"))

    return replace(constraint, end_mark=stage.calls.closing_mark, is_complete=has_ended_a_call)


def _json_examples(template: Template, prompt: Prompt) -> list[str]:
    """Return two replies that have in common only that they are JSON objects."""
    question = {"role": "user", "content": "Hello"}
    answers = [{"role": "assistant", "content": content} for content in ('{"a": 1}', '{"b": 1}')]
    return [template.turn([question, answer], variables=prompt.variables)[1] for answer in answers]


def _beginning_like(examples: list[str], template: Template, prompt: Prompt) -> Constraint:
    """Force the tokens that all these replies begin with. A policy that reasons does so first.

    They are compared as tokens, since a text that stops within a token is one that the policy has never continued.
    """
    cue = prompt.context.text
    answers = [example.rpartition(THINK_END)[2] for example in examples]
    if starts_in_reasoning(cue):
        return Constraint(after_reasoning=_shared_tokens(template, THINK_END, answers))
    space, tag, _ = examples[0].partition(THINK_START)
    if tag and not cue.rstrip().endswith(THINK_END):  # as in Qwen3's template, where the policy writes both tags
        start = tuple(template.encode_after(cue, space + tag))
        return Constraint(start, after_reasoning=_shared_tokens(template, THINK_END, answers))
    return Constraint(_shared_tokens(template, cue, answers))


def _shared_tokens(template: Template, before: str, texts: list[str]) -> tuple[int, ...]:
    columns = zip(*(template.encode_after(before, text) for text in texts), strict=False)
    return tuple(column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns))
