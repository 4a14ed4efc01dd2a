"""Empty packages in place of the GPU-only ones that SGLang imports and a scheduler never calls."""

import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn

from cluster.standins.world import current, unsupported

PACKAGES = (
    "compressed_tensors", "dill", "gguf", "sentencepiece", "sgl_kernel", "torchvision", "triton", "tvm_ffi",
)  # fmt: skip


class _AnyMember(type):
    def __getattr__(cls, name: str) -> str:
        if name[0].isupper():  # as in an enum
            return name
        raise AttributeError(name)


class _Kernel:
    """What `triton.jit` makes of a function."""

    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __getitem__(self, grid: object) -> NoReturn:
        unsupported(f"the Triton kernel {self.__name__}")

    def __call__(self, *_: object, **__: object) -> NoReturn:
        unsupported(f"the Triton function {self.__name__}")


class Placeholder(ModuleType):
    """Has every name: a class if it is capitalised, and otherwise another placeholder."""

    __version__ = "3.6.0"

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.__path__ = []

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name[0].isupper():
            value: Any = _AnyMember(name, (), {"__init__": lambda *_, **__: None})
        else:
            value = Placeholder(f"{self.__name__}.{name}")
        setattr(self, name, value)
        return value

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if not self.__name__.startswith("triton.") and current():
            unsupported(self.__name__)
        decorated = getattr(arguments[0], "__name__", None) if len(arguments) == 1 else None
        return _Kernel(decorated) if decorated else self

    def __or__(self, other: object) -> "Placeholder":
        return self  # in an annotation

    __ror__ = __or__


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, packages: set[str]) -> None:
        self._packages = packages

    def find_spec(self, name: str, *_: object, **__: object) -> importlib.machinery.ModuleSpec | None:
        mine = name.partition(".")[0] in self._packages
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if mine else None

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> ModuleType:
        return Placeholder(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


def install_placeholders() -> None:
    """Only for those that are not installed. SGLang's other models are left out too, being slow to import."""
    sglang = importlib.util.find_spec("sglang")
    assert sglang and sglang.origin
    models = {path.stem for path in Path(sglang.origin).parent.glob("srt/models/*.py")} - {"llama"}
    os.environ["SGLANG_DISABLED_MODEL_ARCHS"] = ",".join(sorted(models))
    missing = {package for package in PACKAGES if importlib.util.find_spec(package) is None}
    # torch and transformers look for these packages once, and must not find the placeholders.
    for module in "torch._dynamo", "torch._inductor.runtime.triton_compat":
        importlib.import_module(module)
    importlib.import_module("torch.utils._triton").has_triton_package()
    importlib.import_module("transformers.utils").is_torchvision_available()
    sys.meta_path.append(_Finder(missing))
    if "triton" in missing:
        _fill_in_triton()
    if "torchvision" in missing:  # this module builds tables from it as it is imported
        name = "sglang.srt.multimodal.exact_gpu_image_preprocess"
        sys.modules[name] = Placeholder(name)


def _fill_in_triton() -> None:
    """The little of it that runs on the host."""
    triton: Any = importlib.import_module("triton")
    for module in "triton.language", "triton.runtime.driver":
        importlib.import_module(module)
    triton.cdiv = lambda total, size: -(-total // size)
    triton.next_power_of_2 = lambda number: 1 << max(0, number - 1).bit_length()
    triton.language.constexpr = type("constexpr", (), {"__new__": lambda _, value=None: value})
    triton.runtime.driver.active.get_current_target = lambda: SimpleNamespace(backend="cpu", arch=0)
