"""The KV cache: its tensors, their layout, its blocks, and copies to and from staging."""
