"""One reader for each kind of file. Each yields a row's values and its location, such as "train.jsonl, line 3"."""
