"""The SGLang engine: its server, started from an environment of its own."""
