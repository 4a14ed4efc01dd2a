"""The precision of each module, from a checkpoint's `quantization_config`."""

import fnmatch
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from cluster.model.shape.modules import Module

_SCALE_BITS = 0.25  # what scales and zero points add to each four-bit weight, in groups of 64 to 128
_LEFT_OUT = (
    "ignore", "exclude_modules", "modules_to_not_convert", "ignored_layers", "llm_int8_skip_modules",
)  # fmt: skip
# The path to the layers differs by family, and in a multimodal checkpoint.
_ROOT = re.compile(r"^(re:\^?)?(?:(?:model|language_model|backbone|transformer|decoder)\\?\.)*(?=layers\b)")
_HEADS = ("lm_head", "language_model.lm_head")
# Not counted, or too small to matter.
_NOT_SIZED = re.compile(
    r"norm|bias|conv|embed|head|vis|audio|projector|merge|mtp|gate\b|router|index|in_proj_[ab]|A_log"
)


class Precision(NamedTuple):
    bits: float = 16
    eight_bit_math: bool = False  # activations have eight bits or fewer too


_METHODS = {
    "fp8": Precision(8, True), "fbgemm_fp8": Precision(8, True), "mxfp8": Precision(8, True),
    "modelopt": Precision(8, True), "eetq": Precision(8, True), "bitnet": Precision(2),
    "mxfp4": Precision(4 + _SCALE_BITS),
}  # fmt: skip


class _Patterns:
    """Modules as a config names them: by a part of their path, a wildcard, or `re:` and an expression."""

    def __init__(self, entries: Iterable[tuple[str, Precision]]) -> None:
        self._paths: dict[str, Precision] = {}
        self._expressions: list[tuple[str, re.Pattern[str], Precision]] = []
        self.unmatched: dict[str, str] = {}  # as each was written
        for written, precision in entries:
            pattern = _ROOT.sub(r"\1model.", written)
            if pattern.startswith("re:") or "*" in pattern:
                source = pattern[3:] if pattern.startswith("re:") else _wildcard(pattern)
                self._expressions.append((pattern, re.compile(source), precision))
            else:
                pattern = re.sub(r"experts\.\d+", "experts.0", pattern.strip(".").removesuffix(".weight"))
                self._paths[pattern] = precision
            self.unmatched[pattern] = written

    def find(self, names: Sequence[str]) -> Precision | None:
        found = {
            pattern: precision
            for pattern, expression, precision in self._expressions
            if any(map(expression.match, names))
        }
        if self._paths:
            found |= {run: self._paths[run] for name in names for run in _runs(name) if run in self._paths}
        for pattern in found:
            self.unmatched.pop(pattern, None)
        return next(iter(found.values()), None)


def _wildcard(pattern: str) -> str:
    """It names a module's children too."""
    return f"{fnmatch.translate(pattern)}|{fnmatch.translate(pattern + '.*')}"


def _runs(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[start:end]) for end in range(1, len(parts) + 1) for start in range(end)]


class Quantisation:
    """Whatever is not quantised is served at 16 bits, as vLLM serves it."""

    def __init__(self, config: dict[str, Any]) -> None:
        config = config.get("quantization") or config  # as `hf_quant_config.json` nests it
        named, default = _targets(config)
        if config and not named and not default:
            default = _overall(config)
        self.eight_bit_kv = bool(config.get("kv_cache_scheme") or config.get("kv_cache_quant_algo"))
        self._dense = self._experts = default or Precision()
        if config.get("quant_method") == "mxfp4":
            self._dense = Precision()
        if (algorithm := config.get("moe_quant_algo")) and not named:
            self._experts = _algorithm(algorithm)
        left_out = [name for key in _LEFT_OUT for name in config.get(key) or ()]
        left_out += [f"re:{rule[2:]}" for rule in config.get("dynamic") or () if rule.startswith("-:")]
        self._left_out = _Patterns((name, Precision()) for name in left_out)
        self._named = _Patterns(named)
        self._head_too = config.get("lm_head") is True

    def of(self, module: Module, layer: int) -> Precision:
        default = self._experts if module.routed else self._dense
        is_router = "gate" in module.path or "router" in module.path
        return self._find(module.names(layer), Precision() if is_router else default)

    def of_head(self) -> Precision:
        return self._find(_HEADS, self._dense if self._head_too else Precision())

    def _find(self, names: Sequence[str], default: Precision) -> Precision:
        left_out, named = self._left_out.find(names), self._named.find(names)
        return left_out or named or default

    def unmatched(self, layers: int) -> list[str]:
        """After `of` has seen every module. Layers past the last are the draft model's."""
        return [
            written
            for written in (*self._left_out.unmatched.values(), *self._named.unmatched.values())
            if not _NOT_SIZED.search(written)
            and all(int(number) < layers for number in re.findall(r"layers\.(\d+)", written))
        ]


def _targets(config: dict[str, Any]) -> tuple[list[tuple[str, Precision]], Precision | None]:
    """The modules that have a precision of their own, and that of the others if the config gives one."""
    if layers := config.get("quantized_layers"):  # ModelOpt's mixed precision
        return [(name, _algorithm(each["quant_algo"])) for name, each in layers.items()], None
    named, default = [], None
    for group in (config.get("config_groups") or {}).values():
        bits = (group.get("weights") or {}).get("num_bits", 16)
        precision = _precision(bits, bool(group.get("input_activations")))
        targets = group.get("targets") or ["Linear"]
        named += [(target, precision) for target in targets if target != "Linear"]
        default = precision if "Linear" in targets else default
    # GPTQ's rules are expressions, and AutoRound's are paths.
    own = {f"re:{rule.removeprefix('+:')}": each for rule, each in (config.get("dynamic") or {}).items()}
    own |= config.get("extra_config") or {}
    if exceptions := [(name, _precision(each["bits"])) for name, each in own.items() if "bits" in each]:
        return exceptions, _overall(config)
    return named, default


def _overall(config: dict[str, Any]) -> Precision:
    method = str(config.get("quant_method"))
    if bits := config.get("bits") or config.get("w_bit"):
        return _precision(bits)
    if config.get("load_in_4bit") or config.get("load_in_8bit"):
        return _precision(4 if config.get("load_in_4bit") else 8)
    if algorithm := config.get("quant_algo"):
        return _algorithm(algorithm)
    if "quant_algo" in config:  # only its KV is quantised
        return Precision()
    if method not in _METHODS:
        raise ValueError(f"quantization_config ({method}) does not say how many bits a weight has")
    return _METHODS[method]


def _algorithm(name: str) -> Precision:
    """ModelOpt's names: FP8, NVFP4, W4A16_NVFP4, INT4_AWQ and the like."""
    name = name.upper()
    if not (bits := re.search(r"(?:W|FP|INT)([48])", name)):
        raise ValueError(f"quant_algo {name:.40} does not say how many bits a weight has")
    return _precision(int(bits[1]), not re.search(r"A16|INT4|_WO", name))


def _precision(bits: float, eight_bit_math: bool = False) -> Precision:
    if not 1 <= bits <= 16:
        raise ValueError(f"quantization_config says that a weight has {bits} bits; expected 1 to 16")
    return Precision(bits + _SCALE_BITS * (bits == 4), eight_bit_math)
