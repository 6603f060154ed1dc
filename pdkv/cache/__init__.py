"""Describes a KV cache: its tensors, their layout, its block tables, and the weights behind it.

A caller's `KVCache` and `groups` are checked in `placed`, and `survey` turns them into one
`layout`, which is all that the other rooms and the peers see. `registration` decides what memory
the library is given.
"""
