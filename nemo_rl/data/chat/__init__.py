"""How a chat template writes a reply, and how a sampled reply is read back."""
