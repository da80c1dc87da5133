"""What a checkpoint records about a Hugging Face model, so that `export` can write a folder for `from_pretrained`."""

import copy
import sys
from typing import Any

import torch

FILES = ("config.json", "generation_config.json")


def outermost(model: torch.nn.Module, within: str = "") -> dict[str, Any]:
    """Return the transformers models under the prefix `within` that are not part of another, by their prefixes."""
    kind = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    found: dict[str, Any] = {}
    for path, module in model.named_modules() if kind else ():
        prefix = f"{path}." if path else ""
        if kind and isinstance(module, kind) and prefix.startswith(within) and not prefix.startswith(tuple(found)):
            found[prefix] = module
    return found


def describe(model: torch.nn.Module) -> dict[str, Any] | None:
    """Return a checkpoint's "pretrained" entry: the prefix and the config files of the transformers model in `model`.

    Of several, such as a teacher and a student, it is the first that is trained. With none, the result is None.
    """
    if not (found := outermost(model)):
        return None
    prefix = max(found, key=lambda prefix: any(p.requires_grad for p in found[prefix].parameters()))
    net = found[prefix]
    config = copy.deepcopy(net.config)
    config.architectures = [type(net).__name__.removeprefix("FSDP")]  # fully_shard makes a subclass
    setattr(config, "dtype" if hasattr(config, "dtype") else "torch_dtype", str(net.dtype).removeprefix("torch."))
    configs = config, getattr(net, "generation_config", None) if net.can_generate() else None
    try:
        texts = {name: each.to_json_string() for name, each in zip(FILES, configs, strict=True) if each is not None}
    except (TypeError, ValueError):  # a setting that JSON cannot hold must not cost the run its checkpoints
        texts = {}
    return {"prefix": prefix, "files": texts}
