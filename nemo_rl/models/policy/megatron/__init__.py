"""Models trained with Megatron Core. Only `architecture` and `settings` can be imported without it."""
