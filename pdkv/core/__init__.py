"""The protocol, with no I/O: events and the time go into a Node, and actions come out."""
