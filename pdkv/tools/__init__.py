"""The `pdkv` command, and all that only its subcommands use."""
