"""PdkvConnector, vLLM's KV connector over pdkv. docs/vllm.md is its manual."""


def register() -> None:
    """vLLM calls this in each of its processes, through the `vllm.general_plugins` entry point."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    KVConnectorFactory.register_connector("PdkvConnector", f"{__name__}.connector", "PdkvConnector")
