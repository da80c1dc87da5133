"""Matching the names in a file of weights to a model's."""

import collections
import contextlib
import importlib
import itertools
import re
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

import torch

from towerflow.checkpoint import pretrained
from towerflow.utils import checks

COMPILED = "_orig_mod."
ADAPTED = re.compile(r"(?<![^.])(base_layer|original_module|modules_to_save\.[^.]+)\.")  # what peft puts into names


class Match(NamedTuple):
    """The saved name for each of the model's names that has one, and a prefix that was found for them."""

    sources: dict[str, str]
    prefix: str = ""


def without_wrappers(saved: Iterable[str], own: Iterable[str]) -> dict[str, str]:
    """Return the `saved` names by the model's `own` form of each, despite DistributedDataParallel or torch.compile."""
    own_names = {name.replace(COMPILED, ""): name for name in own}
    bare = {name.replace(COMPILED, ""): name for name in saved}
    if not own_names.keys() & bare.keys():
        bare = {name.removeprefix("module."): source for name, source in bare.items()}
    return {own_names.get(name, name): source for name, source in bare.items()}


def match(saved: Collection[str], model: torch.nn.Module, own: Collection[str], prefix: str, thorough: bool) -> Match:
    """Match the `saved` names, put under `prefix`, to the model's `own`.

    If none is the same, or in any case if `thorough`, they are also tried on each transformers model within `prefix`.
    """
    same = without_wrappers((prefix + name for name in saved), own)
    direct = {name: source.removeprefix(prefix) for name, source in same.items() if name in own}
    if direct and not thorough:
        return Match(direct)
    nets = pretrained.outermost(model, prefix)
    found = {root: _match_within(saved, net, root, own) for root, net in nets.items()}
    scores = {root: (len(set(each.values())), bool(each.keys() & direct.keys())) for root, each in found.items()}
    if not (best := [root for root in found if found[root] and scores[root] == max(scores.values())]):
        return Match(direct)
    if len(best) > 1:
        raise ValueError(
            f"The weights fit {' and '.join(root.rstrip('.') for root in best)} equally well. "
            f"Choose with SaverRestore(path, prefix={best[0].rstrip('.')!r})."
        )
    root = best[0]
    sources = found[root] | direct
    rename, used = _renaming_of(nets[root]), set(sources.values())
    if converted := [name for name in saved if name not in used and rename(name) is None]:
        raise ValueError(
            f"transformers rearranges {checks.abridge(converted, 3)} as it loads them, and SmartInit does not. Load "
            "the model once with from_pretrained, and use what its save_pretrained(save_original_format=False) writes."
        )
    return Match(sources, root if sources != direct else "")


def _match_within(saved: Iterable[str], net: Any, root: str, own: Iterable[str]) -> dict[str, str]:
    """Match as `from_pretrained` would for `net`, whose names in the whole model start with `root`."""
    places, root = collections.defaultdict(list), root.replace(COMPILED, "")
    for name in own:
        if (bare := name.replace(COMPILED, "")).startswith(root):
            for form in {bare := bare.removeprefix(root), ADAPTED.sub("", bare)}:
                places[form].append(name)
    rename, base, sources = _renaming_of(net), f"{net.base_model_prefix}.", dict[str, str]()
    for source in saved:
        bare = source.replace(COMPILED, "").removeprefix("base_model.model.")  # as a peft model saves them
        forms = (form for each in (rename(bare), bare) if each for form in (each, base + each, each.removeprefix(base)))
        sources |= dict.fromkeys(next((places[form] for form in forms if form in places), ()), source)
    return sources


def _renaming_of(net: Any) -> Callable[[str], str | None]:
    """Return the function from a name in published files to that in `net`, or to None if the values change too."""
    with contextlib.suppress(ImportError, AttributeError, TypeError):  # transformers has these since version 5
        loading = importlib.import_module("transformers.core_model_loading")
        rules = importlib.import_module("transformers.conversion_mapping").get_model_conversion_mapping(net)
        renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]

        def rename(name: str) -> str | None:
            renamed, converter = loading.rename_source_key(name, renamings, converters)
            return None if converter else renamed

        rename("weight")
        return rename
    return lambda name: re.sub(r"LayerNorm\.gamma$", "LayerNorm.weight", name).replace(
        "LayerNorm.beta", "LayerNorm.bias"
    )


def with_ties(names: Collection[str], model: torch.nn.Module) -> set[str]:
    """Return `names` and the model's other names for the same tensors."""
    named = model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False)
    identities = {name: id(tensor) for name, tensor in itertools.chain(*named)}
    chosen = {identities[name] for name in names if name in identities}
    return {*names, *(name for name, identity in identities.items() if identity in chosen)}
