"""Parses GPU names as clouds, drivers and people write them, such as `H100 SXM5 80GB`."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

# Words that tell no two GPUs apart.
_BRANDS = "nvidia|geforce|tesla|amd|instinct|apple|rtx"
_FILLER = re.compile(
    r"\b(intel|r|tm|gpu|graphics|tensor core|generation|edition|vram|mega|vf"
    r"|ampere|hopper|lovelace|blackwell|gddr\dx?)\b"
)
# Words that name a maker or an architecture, and so must be true of the GPU.
_ORIGIN = re.compile(r"\b(nvidia|amd|intel|apple|ampere|hopper|lovelace|blackwell)\b")
_FORM = re.compile(r"(pci ?e|nvlink|nvl(?!\d)|sxm|hgx|oam)([2-7](?!\d| ?gi?b))?")
_MEMORY = re.compile(r"\b([1-9]\d{0,2}) ?(?:gib|gb|g)\b")
_MEMORY_KIND = re.compile(r"\bhbm ?(\d)e?\b")
MODULE = "module"  # the form of a GPU on a baseboard, as against a PCIe card
# The driver's total as a share of the advertised size. Error correction takes up to a fifteenth.
_USABLE_SHARES = (0.93, 1.03)


class GpuName(NamedTuple):
    """What a name states about a GPU. An empty set means that it is silent on that point."""

    chip: str  # such as h100
    forms: frozenset[str]  # the form factors: pcie, nvl or `MODULE`
    sxm_generations: frozenset[str]  # the 5 of SXM5
    hbm_generations: frozenset[str]  # the 3 of HBM3e
    sizes_gib: frozenset[int]


def squeezed(name: str) -> str:
    """Return a name in lower case, without its brand and its punctuation."""
    return re.sub(rf"{_BRANDS}|[\W_]", "", name.lower())


def parse_name(name: str) -> GpuName:
    """Take a name apart. An unknown word stays in `chip`, which then matches no GPU."""
    text = re.sub(r"[\W_]+", " ", name.lower()[:200])
    forms = [(word.replace(" ", ""), number) for word, number in _FORM.findall(text)]
    text = _FORM.sub(" ", text)
    return GpuName(
        chip=squeezed(_FILLER.sub(" ", _MEMORY_KIND.sub(" ", _MEMORY.sub(" ", text)))),
        forms=frozenset(word if word in ("pcie", "nvl") else MODULE for word, _ in forms),
        sxm_generations=frozenset(number for word, number in forms if word == "sxm" and number),
        hbm_generations=frozenset(_MEMORY_KIND.findall(text)),
        sizes_gib=frozenset(map(int, _MEMORY.findall(text))),
    )


def contradicts(name: str, vendor: str, architecture: str) -> bool:
    """Tell whether a name gives another maker or architecture, as `Intel A40` does."""
    own = f"{vendor} {architecture}".lower().replace("ada", "ada lovelace").split()
    return any(word not in own for word in _ORIGIN.findall(re.sub(r"[\W_]+", " ", name.lower())))


def size_error(stated: GpuName, memory_gib: float) -> float:
    """Return the relative error of the stated memory size, or 0 if the name states none."""
    return max((abs(memory_gib / size - 1) for size in stated.sizes_gib), default=0)


def agrees(stated: GpuName, own: Sequence[GpuName], form: str, memory_gib: float) -> bool:
    """Tell whether all that a name states is true of the GPU whose names are `own`."""
    low, high = _USABLE_SHARES
    return (
        any(stated.chip == name.chip for name in own)
        and stated.forms <= {form}.union(*(name.forms for name in own))
        and all(low * size <= memory_gib <= high * size for size in stated.sizes_gib)
        and _allows((name.sxm_generations for name in own), stated.sxm_generations)
        and _allows((name.hbm_generations for name in own), stated.hbm_generations)
    )


def _allows(known: Iterable[frozenset[str]], stated: frozenset[str]) -> bool:
    """Tell whether a stated generation is among those that a GPU's names give, if any do."""
    own = frozenset[str]().union(*known)
    return not own or stated <= own
