"""TorchScript modules, which keep their tensors in C++."""

import re
from contextlib import suppress
from typing import Any

from leakmagic.heap.kinds import Parts
from leakmagic.libraries.torch.tensors import REFUSALS
from leakmagic.runtime.classes import attributes, class_module, class_name, mro

# Reading an attribute of another type could build an instance of the user's class.
_TENSORS = re.compile(r"Tensor|Optional\[Tensor\]|List\[Tensor\]")


class Scripts:
    """Reads the Python wrapper that each scripted, traced or loaded module has."""

    def __init__(self, module: Any) -> None:
        self._core = module._C

    def is_script_class(self, cls: type) -> bool:
        names = ((class_module(base), class_name(base)) for base in mro(cls))
        return ("torch.jit._script", "RecursiveScriptModule") in names

    def parts(self, wrapper: object) -> Parts:
        own = attributes(wrapper)
        if type(module := own.get("_c")) is not self._core.ScriptModule:
            return []
        found: Parts = list(attributes(own.get("_modules")).get("_python_modules", {}).items())
        with suppress(*REFUSALS):
            found += self._attributes(module)
        with suppress(*REFUSALS):
            found += self._constants(module)
        return found

    def _attributes(self, module: Any) -> Parts:
        """Return the module's tensor attributes, its parameters and buffers included."""
        found: Parts = []
        for name, (kind, _) in self._core.ConcreteModuleType.from_jit_type(module._type()).get_attributes().items():
            value = module.getattr(name) if _TENSORS.fullmatch(kind.annotation_str) else None
            found += (
                [(f"{name}[{n}]", item) for n, item in enumerate(value)] if type(value) is list else [(name, value)]
            )
        return found

    def _constants(self, module: Any) -> Parts:
        """Return the tensors that are constants of the module's graphs.

        Freezing moves the weights there, and tracing moves any tensor that is no parameter or buffer.
        """
        nodes = [
            (name, node)
            for name in module._method_names()
            for node in module._get_method(name).graph.findAllNodes("prim::Constant")
            if node.hasAttribute("value") and node.kindOf("value") == "t"
        ]
        return [(f"{name}.graph", node.t("value")) for name, node in nodes]
