"""What verifiers and NeMo Gym share: each plays whole episodes against the endpoint, from a Python of its own."""
