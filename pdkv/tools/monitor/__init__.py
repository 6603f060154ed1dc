"""Engines as seen from outside: readings of their control ports, and the monitor's routes.

`readings.py` asks the engines, `fleet.py` finds more of them, and `peers.py` judges their links.
`pdkv status` and `pdkv drain` build on those. `routes.py` serves readings over HTTP, in the forms
of `loads.py` and `metrics.py`.

Whatever an engine answers is a stranger's input here: any process that can listen on the port may
have written it.
"""
