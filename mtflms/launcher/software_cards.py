"""The software cards that `--softgpu` asks for."""

from __future__ import annotations

from dataclasses import dataclass

from mtflms import softgpu
from mtflms.errors import ConfigError
from mtflms.units import MIB, parse_bandwidth, parse_size


@dataclass(frozen=True)
class SoftwareCards:
    """With no sizes, the machine's own cards are used and `install` does nothing."""

    sizes_bytes: tuple[int, ...] = ()
    link_bytes_per_second: float = 0

    @classmethod
    def from_flags(cls, sizes: str | None, link: str | None) -> SoftwareCards:
        if sizes is None:
            if link is not None:
                raise ConfigError("--softgpu-link is for software cards.", "Add --softgpu SIZE, or drop the flag.")
            return cls()
        sizes_bytes = tuple(parse_size(size, "A size in --softgpu") for size in sizes.split(","))
        if min(sizes_bytes) < MIB or len(sizes_bytes) > softgpu.MAX_CARDS:
            fix = f"Give up to {softgpu.MAX_CARDS} sizes of 1MiB or more, each with its unit: --softgpu 300MiB"
            raise ConfigError(f"--softgpu is {sizes!r}.", fix)
        return cls(sizes_bytes, parse_bandwidth(link, "--softgpu-link") if link is not None else 0)

    def install(self) -> None:
        """Adds the cards to this process. It imports TensorFlow, and must be the first to do so."""
        if not self.sizes_bytes:
            return
        try:
            softgpu.install([size / MIB for size in self.sizes_bytes], self.link_bytes_per_second / 1e6)
        except softgpu.UnavailableError as error:
            raise ConfigError(error.problem, error.fix, code="softgpu_unavailable") from None

    def as_flags(self) -> list[str]:
        """The flags that give a child `mtflms` the same cards."""
        flags = [f"--softgpu={','.join(map(str, self.sizes_bytes))}"] if self.sizes_bytes else []
        return flags + ([f"--softgpu-link={self.link_bytes_per_second:.0f}"] if self.link_bytes_per_second else [])
