"""The built-in engine, which needs only torch and transformers."""
