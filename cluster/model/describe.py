"""What can be known of a model without torch or its weights."""

from difflib import get_close_matches
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace
from safetensors import SafetensorError, safe_open

from cluster.model.architecture import Architecture, Routing
from cluster.model.builtin import END_OF_TEXT, builtin_architecture
from cluster.model.families import read_architecture
from cluster.model.files import description_folder, read_json, weight_files
from cluster.model.regroup import regrouped
from cluster.model.shape.read import read_shape
from cluster.model.slicing import count_slices, slice_shape
from cluster.protocol.config import BUILTIN_MODELS, Config
from cluster.protocol.errors import InputError
from cluster.protocol.layout import Group, Layout
from cluster.protocol.shape import ModelShape

_ELEMENT_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}


class ModelInfo(Struct, frozen=True):
    layout: Layout
    source: str  # a built-in name, a hub id or an absolute folder
    architecture: Architecture  # in the simulator, a real model's is a stand-in: see `layout.shape`
    dtype: str  # what it runs in: never `auto`
    stored_dtype: str = "float32"

    @property
    def builtin(self) -> bool:
        return self.source in BUILTIN_MODELS

    @property
    def has_weights(self) -> bool:
        """Whether a run reads them from files."""
        return not (self.builtin or self.layout.shape)

    @property
    def notices(self) -> list[str]:
        if not (shape := self.layout.shape):
            return []
        doubts = {
            "these keys of its config look like sizes, and kvrig does not know them": shape.unknown_keys,
            "its quantisation names modules that kvrig cannot place": shape.unknown_modules,
        }
        return [
            f"model: its size may be wrong, because {doubt}: {', '.join(names[:8])}"
            + f" and {len(names) - 8} more" * (len(names) > 8)
            for doubt, names in doubts.items()
            if names
        ]


def describe(config: Config) -> ModelInfo:
    """Raises `InputError` for a model that cannot be found or run."""
    if config.model in BUILTIN_MODELS:
        architecture = builtin_architecture(config.model, config.groups)
        own = "float32" if config.dtype == "auto" else config.dtype
        return ModelInfo(_layout(config, architecture, own, (END_OF_TEXT,)), config.model, architecture, own)

    source = _resolve(config.model)
    path = description_folder(source) / "config.json"
    if not path.exists():
        raise InputError(f"model {source}: it has no config.json")
    raw = read_json(path)
    eos = read_json(path.with_name("generation_config.json")).get("eos_token_id", raw.get("eos_token_id"))
    if not raw.get("quantization_config") and (side := read_json(path.with_name("hf_quant_config.json"))):
        raw["quantization_config"] = {"quant_method": "modelopt"} | side
    try:
        runs_it = (config.subject, config.runtime) == ("builtin", "ray")
        shape = None if runs_it else read_shape(raw, config.cost.kv_cache_dtype == "fp8")
        architecture = _stand_in(shape) if shape else read_architecture(raw)
        eos_tokens = msgspec.convert([eos] if isinstance(eos, int) else eos or [], tuple[int, ...])
    except (ValueError, msgspec.ValidationError) as error:
        raise InputError(f"{path}: {error}") from None
    if config.groups is not None:
        architecture = regrouped(architecture, config.groups, config.model)
    stored = str(raw.get("dtype") or raw.get("torch_dtype") or "float32")  # transformers 5 renamed it
    if shape:
        heaviest = max((layers.token_bytes for layers in shape.attention), default=0)
        page_bytes = heaviest * config.engine.block_size or shape.state_bytes
        latent = any(layers.latent for layers in shape.attention)
        layout = replace(
            _layout(config, architecture, "bfloat16", eos_tokens),
            page_bytes=page_bytes,
            shape=shape,
            latent=latent,
        )
        return ModelInfo(layout, source, architecture, "bfloat16", stored)
    dtype: str = stored if config.dtype == "auto" else config.dtype
    if dtype not in _ELEMENT_BYTES:
        raise InputError(f"{path}: its dtype is {dtype}; set dtype to one of {', '.join(_ELEMENT_BYTES)}")
    return ModelInfo(_layout(config, architecture, dtype, eos_tokens), source, architecture, dtype, stored)


def fetch_weights(info: ModelInfo) -> None:
    """Download the weights now, so that the workers on this machine find them in the cache."""
    if not info.has_weights:
        return
    for path in weight_files(info.source):
        try:
            safe_open(path, framework="numpy")  # reads the header alone
        except (OSError, SafetensorError) as error:
            raise InputError(f"{path}: cannot be read as safetensors: {error}") from None


def _stand_in(shape: ModelShape) -> Architecture:
    """A model with the same groups, heads and experts. Several windows count as the widest."""
    windows = {layers.window for layers in shape.attention}
    groups = (
        *[Group("full")] * (0 in windows),
        *[Group("window", max(windows, default=0))] * any(windows),
        *[Group("recurrent")] * bool(shape.state_bytes),
    )
    routed = tuple(range(shape.routed_layers))
    return replace(
        builtin_architecture("tiny-dense", groups),
        layer_groups=tuple(range(len(groups))) * 4,  # enough for any other `groups`
        mamba=None,
        vocab_size=shape.vocab_size,
        max_context=shape.max_context,
        heads=shape.heads or 64,
        kv_heads=max((layers.kv_heads for layers in shape.attention), default=64),
        routing=Routing(layers=routed, experts=shape.experts, top_k=shape.top_k, width=1) if routed else None,
    )


def _resolve(model: str) -> str:
    folder = Path(model).expanduser()
    if model and folder.is_dir():
        return str(folder.resolve())
    if model.count("/") != 1 or model.startswith(("/", ".", "~")):
        nearest = get_close_matches(model, BUILTIN_MODELS, n=1)
        raise InputError(
            f"model: {model} is not a folder, a hub id (owner/name) or one of {', '.join(BUILTIN_MODELS)}"
            + (f"; did you mean {nearest[0]}?" if nearest else "")
        )
    return model


def _layout(config: Config, architecture: Architecture, dtype: str, eos_tokens: tuple[int, ...]) -> Layout:
    routing = architecture.routing
    tile_bytes = config.engine.block_size * architecture.head_dim * _ELEMENT_BYTES[dtype]
    slices = count_slices(config, architecture)
    return Layout(
        groups=architecture.groups,
        block_size=config.engine.block_size,
        page_bytes=slices * slice_shape(architecture, slices, 1, tile_bytes).tiles_per_page * tile_bytes,
        slices=slices,
        vocab_size=architecture.vocab_size,
        max_context=min(architecture.max_context, config.engine.max_context or architecture.max_context),
        eos_tokens=eos_tokens,
        expert_shape=(len(routing.layers), routing.top_k) if routing else None,
        num_experts=routing.experts if routing else 0,
        latent=config.model in ("tiny-mla", "tiny-sparse-mla"),
    )
