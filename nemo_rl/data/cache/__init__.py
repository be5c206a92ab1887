"""A cache on disk for each pass over a run's rows, such as parsing or tokenising them.

A pass is stored under a hash of all that decides its result: its rows, its settings and the code. The first pass counts
the bytes of the data files as its rows, and each later one the `digest` of the list that an earlier one gave. So a
change reaches exactly the passes that depend on it, and nothing ever has to be invalidated.

`passes` decides whether to run a pass, `entry` is the format of its file, `hidden_values` keeps secrets out of it, and
`cleaning` removes the files that are no longer used.
"""

from nemo_rl.data.cache.passes import cached, cached_in, folder_of

__all__ = ["cached", "cached_in", "folder_of"]
