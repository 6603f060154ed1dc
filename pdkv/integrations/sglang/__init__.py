"""The `pdkv` transfer backend of SGLang. docs/sglang.md is its manual."""


def register() -> None:
    """SGLang calls this in each of its processes, through the `sglang.srt.plugins` entry point."""
    from pdkv.integrations.sglang import hooks

    hooks.install()
