"""What modules, optimizers and tensors are to a training loop."""

from typing import Any

from leakmagic.heap.kinds import Models
from leakmagic.heap.links import Step, Via
from leakmagic.libraries.torch.tensors import Tensors
from leakmagic.runtime.classes import attributes, is_a, members, mro

_TABLES = ("_parameters", "_buffers", "_modules")


class TorchModels(Models):
    """Reads the attributes of modules and optimizers, and calls none of their methods."""

    def __init__(self, module: Any, tensors: Tensors) -> None:
        self._nn, self._optimizer, self._tensors = module.nn, module.optim.Optimizer, tensors

    def is_module(self, cls: type) -> bool:
        return type.__subclasscheck__(self._nn.Module, cls)

    def is_sequence(self, module: object) -> bool:
        forward = next(members(cls)["forward"] for cls in mro(type(module)) if "forward" in members(cls))
        return forward is self._nn.Sequential.forward

    def is_training(self, module: object) -> bool:
        return attributes(module).get("training") is not False

    def is_optimizer(self, cls: type) -> bool:
        """Return whether `cls` is an optimizer, or a wrapper that has `step` and `zero_grad`."""
        has_methods = all(any(name in members(base) for base in mro(cls)) for name in ("step", "zero_grad"))
        return type.__subclasscheck__(self._optimizer, cls) or (has_methods and not self.is_module(cls))

    def members(self, module: object) -> list[tuple[Step, Any]]:
        own = attributes(module)
        named = [item for name in _TABLES if is_a(own.get(name), dict) for item in list(dict.items(own[name]))]
        # A scripted module's tables are no dicts, and a tensor may be a plain attribute.
        named += attributes(own.get("_modules")).get("_python_modules", {}).items()
        named += (item for item in list(own.items()) if is_a(item[1], self._tensors.base))
        return [
            (Step(Via.INDEX, int(name)) if name.isdecimal() else Step(Via.ATTRIBUTE, name), value)
            for name, value in named
            if type(name) is str and value is not None
        ]

    def is_parameter(self, tensor: object) -> bool:
        return is_a(tensor, self._nn.Parameter) or self._tensors.is_trained(tensor)

    def gradient(self, tensor: object) -> object:
        return self._tensors.gradient(tensor)

    def storages(self, tensor: object) -> list[Any]:
        tensors, seen = [tensor], {id(tensor)}
        for outer in tensors:
            if not self._tensors.is_python_wrapper(outer):
                continue
            for inner in attributes(outer).values():
                if is_a(inner, self._tensors.base) and id(inner) not in seen:
                    seen.add(id(inner))
                    tensors.append(inner)
        return [
            self._tensors.memory.first_alike(storage) for part in tensors for storage in self._tensors.storages(part)
        ]
