"""The SGLang engine, whose server the library starts from a separate Python environment."""
