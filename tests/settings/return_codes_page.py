"""Writes docs/return-codes.md from the table: python -m tests.settings.return_codes_page"""

from pathlib import Path

from pdkv.core.attempts import WAITS
from pdkv.settings.policy import EFFECTS, TABLE, UNSETTLED, Action

_PAGE = """\
<!-- Generated from pdkv/settings/policy.py by `python -m tests.settings.return_codes_page`. -->
# Return codes

`pdkv.Status` has every CANN return code. One table maps each to an action, for links, unlinks and
pulls, whether the code comes from the library or from pdkv itself. Today's library returns few of
them, and reports a dead link or a full device as plain `FAILED`, so pdkv raises the rest where it
can see the condition.

| Status | Value | Meaning | pdkv raises it when | Action |
|---|---|---|---|---|
{codes}

## Actions

| Action | What happens |
|---|---|
{actions}

- Each decision is an entry of `result.attempts`, a log line and a count in `stats()`.
- A wave gets `Policy.max_attempts` tries, and progress resets the count. When they are used up,
  the action is `recompute`.
- A peer that is silent costs a pull time, and no tries. The pull
  [waits for it](embedding.md#stalls). A try has met a silence if a request timed out or it
  took half a `call_timeout`, and it ended with {waits}.
  To give up at the first silence instead, map those codes to `recompute`.
- At its deadline a pull ends with the code of its last attempt. If nothing had failed, that is
  `TIMEOUT` once it has begun to read, and `WAIT_PROC_TIMEOUT` before.
- After {unsettled}, reads may still be on the
  wire. The link is torn down before the blocks are handed back, whatever the policy says, and
  100 ms more must pass. If that first unlink fails, the blocks are lost and the agent is dead.
- A pull that its own agent refuses with `LINK_BUSY`, for overload, is not tried again.
- When `Policy.breaker_failures` pulls in a row use up their tries on a peer, its breaker opens.
  Each new pull still tries, but ends at once if it fails in the same way. After `quarantine` it
  does not try. A pull that succeeds closes the breaker, as does a probe, at most 8 s apart. A
  silence, a limit or a full queue opens none.
- A fault report is one JSON line in the log. The newest 16 are in `stats()["fault_reports"]`.

## Overriding a row

```python
import pdkv

policy = pdkv.Policy(actions={{pdkv.Status.TIMEOUT: pdkv.Action.RECOMPUTE}}, pull_timeout="5s")
assert policy.action(pdkv.Status.TIMEOUT) is pdkv.Action.RECOMPUTE
```

[configuration.md](configuration.md) lists the policy's other fields.
"""


def render():
    def action(row):
        floor = row.at_one_block
        return f"`{row.action}`" + (f", then `{floor}`" if floor is not Action.RETRY else "")

    return _PAGE.format(
        codes="\n".join(
            f"| `{status}` | {status.value} | {row.meaning} | {row.detected} | {action(row)} |"
            for status, row in TABLE.items()
        ),
        actions="\n".join(f"| `{name}` | {effect.text} |" for name, effect in EFFECTS.items()),
        waits=", ".join(f"`{status}`" for status in WAITS),
        unsettled=", ".join(f"`{status}`" for status in TABLE if status in UNSETTLED),
    )


if __name__ == "__main__":
    (Path(__file__).parents[2] / "docs" / "return-codes.md").write_text(render())
