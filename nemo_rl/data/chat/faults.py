"""What is wrong with the form of a sampled reply, whatever it says."""

import re

from nemo_rl.config.rollouts import Fault
from nemo_rl.data.chat.reasoning import mark_positions
from nemo_rl.data.chat.reply_form import ReplyForm
from nemo_rl.data.task import Message

_CALL_TAG = re.compile(r"</?(tool|function)_call>")


def faults_of(message: Message, prompt: str, form: ReplyForm) -> frozenset[Fault]:
    """Return the faults of a reply that has been read, with its text as `response`. Only the prompt's end matters."""
    content = message["content"].strip()
    reasoning = message.get("reasoning_content", "")
    has_calls = bool(message.get("tool_calls"))
    faults: set[Fault] = set()
    # A call inside reasoning that ends is only thought of.
    if not has_calls and ("malformed" in message or _CALL_TAG.search(content or reasoning)):
        faults.add("malformed_call")
    if _has_a_stray_mark(message["response"], prompt, form):
        faults.add("stray_reasoning_mark")
    if not (content or has_calls):
        faults.add("no_answer")
        if not form.split(message["response"], prompt).is_finished:
            faults.add("unfinished_reasoning")
    if content and content == reasoning:
        faults.add("repeated_reasoning")
    return frozenset(faults)


def _has_a_stray_mark(text: str, prompt: str, form: ReplyForm) -> bool:
    """Whether the reasoning marks are other than those of one block at the start, which the prompt may have opened."""
    marks = form.marks
    openers, closers = mark_positions(marks, text)
    prompt_marks = form.trailing_marks(prompt)
    opens_itself = bool(openers) and not prompt_marks and not text[: openers[0]].strip()
    if len(openers) > int(opens_itself):
        return True
    if marks.closer_is_shared:
        return False
    may_close = opens_itself or form.opens_reasoning(prompt) or (form.may_begin_closed and not prompt_marks)
    return len(closers) > int(may_close)
