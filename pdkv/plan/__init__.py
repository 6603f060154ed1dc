"""Decides what a pull reads, from whom, and in which way. Nothing here does any I/O.

Once for each peer, `sources` pairs its layout with ours, using `checks` and `direct`. Then, for
each pull, `steps` puts the blocks in order and `waves` cuts them into waves, using `rows` to find
where tokens lie and `cost` to choose each wave's size and way.

"Theirs" and "there" are the prompt side. "Mine" and "here" are the decode device that pulls.
"""
