"""verifiers' environments, which play episodes through the agents' endpoint from a process of their own."""
