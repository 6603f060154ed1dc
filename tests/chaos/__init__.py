"""A fleet of real processes under SIGKILL, SIGSTOP and partitions: `python -m tests.chaos`."""
