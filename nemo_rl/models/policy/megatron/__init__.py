"""Models trained with Megatron Core. Only `families` and `settings` can be imported without it."""
