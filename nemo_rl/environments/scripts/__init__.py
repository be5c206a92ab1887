"""Files that run on their own, in a sandbox or a reward's process. They import nothing of ours."""
