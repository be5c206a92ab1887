"""Writing, verifying and finding checkpoints.

A checkpoint is a folder `step_N` with a manifest, `checkpoint.json`, that holds the run's state and each file's size
and checksum. `store.py` manages such folders on disk, `mirror.py` manages them in remote storage, and `archive.py`
combines the two for a run. `shards.py` and `tensors.py` define how tensors are stored.
"""
