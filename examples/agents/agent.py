"""An agent that conducts the chat itself, through OpenAI's client."""

import re

from openai import OpenAI

from nemo_rl import Task


def think_twice(task: Task, base_url: str, api_key: str, model: str) -> float:
    chat = list(task.messages)
    with OpenAI(base_url=base_url, api_key=api_key) as client:
        draft = client.chat.completions.create(model=model, messages=chat).choices[0].message
        chat += [draft, {"role": "user", "content": "Check that, and give only the number."}]
        final = client.chat.completions.create(model=model, messages=chat).choices[0].message
    return float(re.findall(r"\d+", final.content) == [str(task.answer)])
