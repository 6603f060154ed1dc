from pdkv.core.runtime import BURST, PAUSE, Throttle


def test_a_flood_gives_a_burst_and_then_one_line_a_pause_and_none_goes_uncounted():
    throttle = Throttle()
    lines = {tick / 10: throttle.line("a", "text", tick / 10) for tick in range(301)}
    logged = {when: line for when, line in lines.items() if line}
    assert list(logged)[BURST:] == [PAUSE, 2 * PAUSE, 3 * PAUSE]
    assert list(logged.values()) == ["text"] * BURST + [
        f"text ({count} more like this were not logged)" for count in (90, 99, 99)
    ]


def test_each_kind_has_its_own_burst_and_gets_it_back_after_a_calm():
    throttle = Throttle()
    for now in (0, BURST * PAUSE):
        for kind in "ab":
            assert sum(bool(throttle.line(kind, "text", now)) for _ in range(50)) == BURST
