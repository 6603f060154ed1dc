"""A vLLM worker extension that changes a running engine's weights in the ways that trainers do.

vLLM's own transfer engines need a GPU, so this registers one that reads its tensors from a file.
"""

from dataclasses import dataclass
from pathlib import Path

from safetensors.torch import load_file
from vllm.distributed.weight_transfer import base
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.model_executor.model_loader import reload

BACKEND = "from_files"


def _tensors(directory):
    return sorted(load_file(Path(directory, "model.safetensors")).items())


@dataclass
class _Update(base.WeightTransferUpdateInfo):
    directory: str
    half: int


class _FromFiles(base.WeightTransferEngine):
    init_info_cls, update_info_cls = base.WeightTransferInitInfo, _Update

    def start_weight_update(self):  # 0.23's worker does this and the next itself
        reload.initialize_layerwise_reload(self.model)

    def finish_weight_update(self):
        reload.finalize_layerwise_reload(self.model, self.model_config)

    def receive_weights(self, update_info, load_weights=None):
        tensors = _tensors(update_info.directory)
        middle = len(tensors) // 2
        half = tensors[middle:] if update_info.half else tensors[:middle]
        (load_weights or self.model.load_weights)(half)

    def init_transfer_engine(self, init_info):
        """It has no peer to meet."""

    def shutdown(self):
        """Nor any to leave."""

    @staticmethod
    def trainer_send_weights(iterator, trainer_args):
        raise NotImplementedError


WeightTransferEngineFactory.register_engine(BACKEND, _FromFiles)


class Trainer:
    def load_norms(self, directory):
        """These need no rearranging after they are loaded, as a CPU's linear layers do."""
        self.get_model().load_weights(each for each in _tensors(directory) if "norm" in each[0])

    def scale_norms(self, factor):
        for name, parameter in self.get_model().named_parameters():
            if "norm" in name:
                parameter.data.mul_(float(factor))

    def count_parameters(self):
        return sum(each.numel() for each in self.get_model().parameters())
