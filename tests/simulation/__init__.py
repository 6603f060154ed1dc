"""A whole fleet on the real core, in one thread, on simulated time. A seed replays exactly.

Messages are lost, late, repeated and reordered; processes crash, pause, sleep and are cut off;
clocks drift; and the library returns every code, writes late, sometimes never returns, and on some
links reads the wrong place. Each write, release and result is checked against the invariants as it
happens. After the storm the fleet must heal and hold nothing.

The seed also decides what else a run has: `verify` over a library that spoils bytes, offers that
grow and are preempted, windows and state, engines that both offer and pull, int8, and chats.

test_fleet.py plants bugs in the core and shows that each is found. test_planted_in_pump.py does the
same for the pump's C++.
"""
