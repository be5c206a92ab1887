"""From data files to tokens.

A row passes through these modules, and `loading` drives the first three steps:

1. `sources` turns a name in the config into rows, which `files` and `readers` read exactly as they were written.
2. `shapes` parses each row into a `Task` for RL, or an `Example` for supervised training. `task` defines both.
3. `held_out` keeps the validation rows apart from the training rows.
4. `prompts` tokenises tasks and `encoding` tokenises examples, with the chat template of `template` and `chat`.
5. `order` chooses the rows of each step.

`cache` keeps the result of steps 1 to 4 on disk, so that a second launch repeats none of them.
"""
