"""An OpenAI-compatible HTTP endpoint for a policy, while it trains or under `nemo-rl serve`.

A request passes through `server.py` (HTTP), `bodies.py` (validation) and `service.py` (sampling). A streamed
reply is read by `drafts.py` while it grows, and cut into chunks by `streams.py`.
"""
