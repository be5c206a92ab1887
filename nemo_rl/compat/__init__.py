"""Importing recipes of verl, SkyRL, TRL and NVIDIA's NeMo RL as native configs. No other package knows their keys.

An import has three steps:

1. `reading.py` finds the recipe's library and its keys. For a shell script it uses `launch.py`, `shell.py` and
`words.py`, which follow the script without running it. `identity.py` settles the library and its release, from the
keys and from any copy of the library that `installation.py` finds.
2. `translation.py` gives each key a verdict and native values. It follows the library's YAML table (`table.py`),
which names a function in that library's `rules` wherever a key needs more than a new name. `layouts.py` and
`model_family.py` then fit the result to our backends and to the model.
3. `checking.py` checks it as a launch would, and `writing.py` writes the report and the config.
"""
