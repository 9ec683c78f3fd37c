"""A model's tensors under the names that they have without torch.compile, DDP, checkpointing and PEFT."""

import re
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn import Module

from ._merging import adapter_child, cannot_merge, is_adapter_layer, merging_steps
from ._steps import Cast, Step, plain_step

_WRAPPED_CHILDREN = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_WRAPPER = re.compile(rf"(?<![^.])({'|'.join(_WRAPPED_CHILDREN)})\.")


def without_wrappers(name: str) -> str:
    """Takes out the wrappers that a name alone gives away. A part called `module` may be the model's own."""
    return _WRAPPER.sub("", name) if "_mod" in name else name


@dataclass
class ModelState:
    # By their paths without wrappers. The model itself is at "".
    modules: dict[str, Any] = field(default_factory=dict)
    has_adapter: bool = False
    _has_flat_parameters: bool = False
    # What becomes of the names that start with each prefix: another prefix, an adapter's layer, or nothing.
    _prefixes: dict[str, str | Module | None] = field(default_factory=lambda: {"": ""})
    _layer_prefixes: dict[str, str] = field(default_factory=dict)

    def visit(self, module: Module, live: str = "", prefix: str = "") -> None:
        """`live` is the prefix of the module's names in a state dict, less what `without_wrappers` takes out."""
        children: dict[str, Any] = module._modules
        if name := next((name for name in _WRAPPED_CHILDREN if name in children), None):
            self._has_flat_parameters |= name == "_fsdp_wrapped_module"
            return self.visit(children[name], live, prefix)
        is_parallel = isinstance(module, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel)
        if path := "module" if is_parallel else adapter_child(module):
            self.has_adapter |= not is_parallel
            self._prefixes |= {live: None, f"{live}{path}.": prefix}
            return self.visit(module.get_submodule(path), f"{live}{path}.", prefix)
        self.modules[prefix.removesuffix(".")] = module
        if is_adapter_layer(module):
            self.has_adapter = True
            self._prefixes[live], self._layer_prefixes[live] = module, prefix
            return
        for name, child in children.items():
            if child is not None:
                self.visit(child, f"{live}{name}.", f"{prefix}{name}.")

    def steps(self, model: Module, cast: Cast, ignored: frozenset[str] = frozenset()) -> list[Step]:
        if self._layer_prefixes and self._has_flat_parameters:
            raise cannot_merge("FullyShardedDataParallel flattens the layers' weights, which fully_shard does not")
        steps: list[Step] = []
        layers = dict(self._layer_prefixes)
        # Besides listing the tensors, this makes FSDP2 go back to the shards of any that it has left gathered.
        for key, tensor in model.state_dict(keep_vars=True).items():
            key = without_wrappers(key)
            end = len(key)
            while (live := key[: key.rfind(".", 0, end) + 1]) not in self._prefixes:
                end = len(live) - 1
            target = self._prefixes[live]
            if isinstance(target, str) and (name := target + key[len(live) :]) not in ignored:
                steps.append(plain_step(name, tensor, cast))
            elif isinstance(target, Module) and live in layers:
                steps += merging_steps(layers.pop(live), target, cast)
        return steps
