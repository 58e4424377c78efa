"""Groups ops by the layer that their names suggest. Only the views use this: no plan depends on a name."""

from __future__ import annotations

import re

_PLUMBING = re.compile(r"(while(_loop)?|gradients|parallel_\d+|mtflms|again|tower)(_\d+)?")
_NUMBERED = re.compile(r"(?i)(block|layer|stage|unit|level)[_-]?\d+")


def layer_of(name: str) -> str:
    """The name's scopes up to the first numbered block, or else its first one."""
    scopes = [scope for scope in name.partition(":")[0].split("/")[:-1] if not _PLUMBING.fullmatch(scope)]
    numbered = next((at for at, scope in enumerate(scopes) if _NUMBERED.search(scope)), None)
    return "/".join(scopes[:1] if numbered is None else scopes[: numbered + 1]) or "(top level)"
