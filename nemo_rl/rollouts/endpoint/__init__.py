"""The policy in training, behind OpenAI's API."""
