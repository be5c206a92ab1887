"""How a chat template writes a reply, and how a sampled reply is read back.

Nothing here is keyed by a model's name. What a template does is learned by rendering the small chats of `probes`:

- `reply_form` learns the marks that it puts around reasoning and content, such as `<think>`.
- `call_forms` learns how it writes tool calls, and makes a parser for them.
- `shims` has Jinja that makes up for what it lacks.

With that knowledge, `turns` writes a reply to train on, and `replies` reads a sampled one.
"""
