"""An OpenAI-compatible HTTP endpoint for the policy that is being trained.

A request passes through `server.py` (HTTP), `bodies.py` (validation) and `service.py` (sampling).
"""
