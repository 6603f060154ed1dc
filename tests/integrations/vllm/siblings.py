"""Other connectors, to stand beside pdkv's under a MultiConnector."""

from vllm.distributed.kv_transfer.kv_connector.v1 import base


class EmptyPool(base.KVConnectorBase_V1, base.SupportsHMA):
    """Stands in for a KV pool, whose store is another program. It has nothing."""

    def _nothing(self, *args, **kwargs):
        pass

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = _nothing
    update_state_after_alloc = _nothing

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        return 0, False

    def build_connector_meta(self, scheduler_output):
        return base.KVConnectorMetadata()

    def request_finished_all_groups(self, request, block_ids):
        return False, None


class PoolWithHandshake(EmptyPool):
    def get_handshake_metadata(self):
        return base.KVConnectorHandshakeMetadata()


class PoolOfStates(EmptyPool):
    supports_divergent_local_hybrid_hits = True


def beside(pool=EmptyPool, *, pool_first=False, role=None):
    """An engine's `siblings`. The pool has the engine's own role, unless it is given one."""

    def siblings(own):
        other = {"kv_connector": pool.__name__, "kv_connector_module_path": __name__}
        other["kv_role"] = role or own["kv_role"]
        return [other, own] if pool_first else [own, other]

    return siblings
