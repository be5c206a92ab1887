"""The column `sampled_chat`, in which `generate` and `eval` save the chat that a response was sampled in.

A row has it only if SFT would read another chat from the row's other columns, as when its conversation ends in an
older reply. It holds the messages before the response. If the response's reasoning or calls cannot be told from its
text alone, a last message has them in their own fields, with that text as `response`.
"""

from nemo_rl.data.columns import is_blank, lookup, where
from nemo_rl.data.files import RawRow
from nemo_rl.data.messages import checked_text, to_messages
from nemo_rl.data.task import Message
from nemo_rl.errors import UserError

SAMPLED_CHAT = "sampled_chat"


def read_sampled_chat(row: RawRow) -> list[Message] | None:
    """Return the row's sampled chat, ending in its `response`. Return None if that is empty."""
    response = lookup(row, "response")
    if is_blank(response):
        return None
    if not isinstance(response, str):
        raise UserError(f"{where(row, 'response')}: beside {SAMPLED_CHAT}, this must be text, not {response!r:.60}")
    messages = to_messages(row.values[SAMPLED_CHAT], "user", where(row, SAMPLED_CHAT))
    reply = {"role": "assistant", "content": checked_text(response, where(row, "response"))}
    if messages and "response" in messages[-1]:
        parsed = messages.pop()
        if parsed.pop("response") == response:  # or else the user has edited the response since
            reply = parsed
    return [*messages, reply]
