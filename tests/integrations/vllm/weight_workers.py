"""Stand-ins for vLLM's executor and workers, around a model of two tiny layers."""

import pickle
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file


def tensors(version):
    """A checkpoint. Its tensors are large enough that a sample misses most of each."""
    return {f"{name}.weight": torch.full((64, 512), float(version)) for name in ("first", "last")}


def write(directory, version):
    save_file(tensors(version), Path(directory, "model.safetensors"))


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first = torch.nn.Linear(512, 64, bias=False)
        self.last = torch.nn.Linear(512, 64, bias=False)
        self.requires_grad_(False)
        self.load_weights(tensors(1).items())

    def load_weights(self, weights):
        loaded = set()
        for name, tensor in weights:
            parameter = self.get_parameter(name)
            if not tensor.is_meta:
                parameter.data.copy_(torch.where(tensor.isnan(), parameter, tensor))
            loaded.add(name)
        return loaded


class Worker:
    def __init__(self, config, rank):
        self.vllm_config, self.rank, self.model = config, rank, Model()
        self.model_runner = SimpleNamespace(lora_manager=SimpleNamespace(add_adapter=bool))

    def get_model(self):
        return self.model

    def reload_weights(self, weights_path):
        self.model.load_weights(iter(load_file(Path(weights_path, "model.safetensors")).items()))

    def start_weight_update(self):
        self.target = self.model

    def start_draft_weight_update(self):
        self.target = Model()

    def update_weights(self, receive):
        receive(self.target)

    def finish_weight_update(self):
        del self.target


class Executor:
    def __init__(self, config, size):
        self.workers = [Worker(config, rank) for rank in range(size)]

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None):
        """Results are pickled, as they are between processes."""
        function = getattr(Worker, method) if isinstance(method, str) else method
        return [
            pickle.loads(pickle.dumps(function(worker, *self._copy(args), **kwargs or {})))
            for worker in self.workers
        ]

    @staticmethod
    def _copy(args):
        return [each if callable(each) else pickle.loads(pickle.dumps(each)) for each in args]

    def add_lora(self, adapter):
        return True

    def remove_lora(self, number):
        return True
