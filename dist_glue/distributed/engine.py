"""One network and its optimizer under DeepSpeed: forward, backward, step, and checkpoint state."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from dist_glue.distributed.flat_parameters import FlatParameters
from dist_glue.distributed.zero import (
    OPTIMIZER_STATE_KEYS,
    ZeroOptimizer,
    ZeroStrategy,
    count_local_bytes,
    gather_parameters,
    get_unsharded_numel,
    get_unsharded_shape,
    is_sharded,
)
from dist_glue.methods.base import Network, OptimizerFactory


def _assign_weight_decays(network: Network, weight_decay: float) -> list[float]:
    """Return a value for each trainable parameter. As in transformers' Trainer, biases and norms don't decay."""
    return [
        weight_decay * (len(get_unsharded_shape(parameter)) > 1 and "bias" not in name and "norm" not in name.lower())
        for name, parameter in network.named_parameters()
        if parameter.requires_grad
    ]


class Engine:
    """Gradients accumulate in one flat parameter, which DeepSpeed reduces and applies once in a step.

    Above `max_flat_count` trainable parameters, an unsharded copy on each rank would undo ZeRO's saving. DeepSpeed then
    manages the network's tensors directly, and runs each micro-batch's backward pass.
    """

    def __init__(
        self,
        zero: ZeroStrategy,
        network: Network,
        create_optimizer: OptimizerFactory,
        max_grad_norm: float,
        max_flat_count: float,
        weight_decay: float = 0.0,
    ) -> None:
        self.network, self.distributed = network.to(zero.distributed.device), zero.distributed
        parameters = network.get_trainable_parameters()
        self.trainable_tensors: dict[str, Any] = parameters
        self.trainable_count = sum(map(get_unsharded_numel, parameters.values()))
        self.fitted_count = sum(map(torch.numel, network.get_fitted_tensors().values()))
        tensors = (*network.parameters(), *network.buffers())
        self.unsharded_bytes = sum(get_unsharded_numel(tensor) * tensor.element_size() for tensor in tensors)
        self.flat: FlatParameters | None = None
        self.optimizer: ZeroOptimizer | None = None
        self.forward: Callable[[Any], Tensor] = network
        self._hook_engine: Any = None  # the DeepSpeed engine whose hooks gather the network's sharded tensors
        self._is_accumulation_boundary = True

        decays = _assign_weight_decays(network, weight_decay) if weight_decay else []
        self._flat_decays: Tensor | None = None  # for each element
        if self.trainable_count > max_flat_count:
            self.optimizer = ZeroOptimizer(
                zero, network, list(parameters.values()), create_optimizer, max_grad_norm, decays
            )
            self.forward = self._hook_engine = self.optimizer.engine
            return
        if parameters:
            with gather_parameters(parameters.values()):
                self.flat = FlatParameters(parameters, self.distributed.device)
            self.optimizer = ZeroOptimizer(zero, self.flat, [self.flat.parameter], create_optimizer, max_grad_norm)
            self.trainable_tensors = self.flat.bind(network, parameters)
            if decays:
                self._flat_decays = self.flat.flatten(
                    dict(zip(parameters, torch.tensor(decays), strict=True)), self.distributed.device
                )
        if any(map(is_sharded, network.parameters())):
            self._hook_engine = zero.install_gather_hooks(network)

    @property
    def supports_graphs(self) -> bool:
        """A CUDA graph's replay runs no hooks."""
        return self._hook_engine is None

    def set_accumulation_boundary(self, is_boundary: bool) -> None:
        """Declare whether the next micro-batch is the last of its step."""
        assert self.optimizer is not None
        self._is_accumulation_boundary = is_boundary
        self.optimizer.engine.set_gradient_accumulation_boundary(is_boundary)

    def backward(self, loss: Tensor) -> None:
        assert self.optimizer is not None
        if self.flat:
            self.flat.accumulate_gradients(loss)
        else:
            self.optimizer.engine.backward(loss)

    def step(self, learning_rate: float | None) -> None:
        """Call this after every micro-batch. The weights change only at the accumulation boundary."""
        assert self.optimizer is not None
        if self.flat is None:
            self.optimizer.step(learning_rate, self._is_accumulation_boundary)
        elif self._is_accumulation_boundary:
            self.optimizer.engine.backward(self.optimizer.engine())  # passes the accumulated gradient to DeepSpeed
            if self._flat_decays is not None and learning_rate:  # AdamW has one value for the whole flat parameter
                decayed = torch.addcmul(self.flat.weights, self.flat.weights, self._flat_decays, value=-learning_rate)
                self.optimizer.set_master_weight(self.flat.parameter, decayed)
            self.optimizer.step(learning_rate, True)
            self.flat.finish_step()
            self.release_prefetched()

    def count_local_bytes(self) -> int:
        return count_local_bytes(self.network) + (count_local_bytes(self.flat) if self.flat else 0)

    def gather_weights(self) -> dict[str, Tensor]:
        """A collective. Only rank 0 gets the trainable weights, which may share the live ones' memory."""
        assert self.optimizer is not None
        if self.flat:
            return self._unflatten_on_main(self.flat.weights) | self.network.copy_fitted_tensors()
        gather_weight = self.optimizer.gather_weight
        return self._collect_on_main((key, gather_weight(tensor)) for key, tensor in self.trainable_tensors.items())

    def list_optimizer_state_keys(self) -> list[str]:
        return [f"{state_key}/{key}" for state_key in OPTIMIZER_STATE_KEYS for key in self.trainable_tensors]

    def gather_optimizer_state(self) -> dict[str, Tensor]:
        """A collective. Only rank 0 gets the state, which may share the live one's memory."""
        assert self.optimizer is not None
        state: dict[str, Tensor] = {}
        gather_state = self.optimizer.gather_state
        for state_key in OPTIMIZER_STATE_KEYS:
            if self.flat:
                tensors = self._unflatten_on_main(gather_state(self.flat.parameter, state_key))
            else:
                parameters = self.trainable_tensors.items()
                tensors = self._collect_on_main((key, gather_state(tensor, state_key)) for key, tensor in parameters)
            state |= {f"{state_key}/{key}": tensor for key, tensor in tensors.items()}
        return state

    def load_optimizer_state(self, state: dict[str, Tensor], step: int) -> None:
        """`state` is rank 0's, and may come from any stage and world size. It is emptied, to free its memory."""
        assert self.optimizer is not None
        self.optimizer.initialize_state(step)
        for state_key in OPTIMIZER_STATE_KEYS:
            tensors = (
                (key, self.distributed.broadcast(state.pop(f"{state_key}/{key}", torch.empty(0))))
                for key in self.trainable_tensors
            )
            if self.flat:
                flattened = self.flat.flatten(dict(tensors), torch.device("cpu"))
                self.optimizer.set_state(self.flat.parameter, state_key, flattened)
            else:
                for key, tensor in tensors:
                    self.optimizer.set_state(self.trainable_tensors[key], state_key, tensor)

    @torch.no_grad()
    def load_inference_weights(self, weights: dict[str, Tensor]) -> None:
        """`weights` are rank 0's. The optimizer's master copy is not updated, so training can't continue."""
        assert self.flat is not None
        for key, view in self.trainable_tensors.items():
            view.copy_(self.distributed.broadcast(weights.get(key, torch.empty(0))))

    def release_prefetched(self) -> None:
        """Release the parameters that ZeRO-3 gathered for a backward pass that didn't need them."""
        if self._hook_engine is not None:
            self._hook_engine.empty_partition_cache()

    def close(self) -> None:
        if self._hook_engine is not None:
            self._hook_engine.destroy()
        if self.optimizer and self.flat:
            self.optimizer.engine.destroy()
        del (
            self._hook_engine,
            self.forward,
            self.network,
            self.optimizer,
            self.flat,
            self.trainable_tensors,
            self._flat_decays,
        )

    def _unflatten_on_main(self, flat: Tensor) -> dict[str, Tensor]:
        assert self.flat is not None
        return self.flat.unflatten(flat.detach().cpu()) if self.distributed.is_main_process else {}

    def _collect_on_main(self, tensors: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
        return {key: tensor.detach().cpu() for key, tensor in tensors if self.distributed.is_main_process}
