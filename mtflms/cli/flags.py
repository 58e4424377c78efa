"""An argument parser whose errors read like mtflms' own."""

from __future__ import annotations

import argparse
from typing import NoReturn

from mtflms.errors import ConfigError


class Parser(argparse.ArgumentParser):
    """Raises ConfigError for a bad flag, which also masks any secret that the message quotes."""

    def __init__(
        self, prog: str, usage: str | None = None, description: str | None = None, epilog: str | None = None
    ) -> None:
        raw = argparse.RawDescriptionHelpFormatter
        super().__init__(prog, usage, description, epilog, formatter_class=raw, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        if "--softgpu" in message and self.prog != "mtflms":
            raise ConfigError("--softgpu belongs before the command.", self.prog.replace(" ", " --softgpu SIZE "))
        raise ConfigError(f"{message[0].upper()}{message[1:]}.", f"`{self.prog} --help` lists the flags.")
