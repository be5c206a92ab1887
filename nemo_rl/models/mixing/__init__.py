"""Token mixing over packed sequences with shared prefixes: attention, short convolutions and linear recurrences.

These are the only operations through which one token affects another. `hook.py` makes a transformers model call a
`TokenMixer` for all three, so that the rest of the model need not know how its tokens are laid out.
"""
