"""The rule for other projects' settings: each key is read, known to be harmless, or refused by name."""

import copy
import os
import re
from collections.abc import Mapping
from typing import Any

from lmkiln.errors import UserError

# Keys that describe a file or the tool that wrote it, in any format.
_DESCRIPTIVE = (
    r"_.*|unsloth_.*|(.*[_.])?(version|name|name_or_path|path|file|note|notes|comment|description|author|licen[sc]e"
    r"|url|tags|date|created_by)"
)


class Settings:
    """A file's keys, which remembers those that were looked at. A key that is null counts as absent."""

    def __init__(self, values: Mapping[str, Any], source: object) -> None:
        self.source, self.prefix = source, ""
        waived = {name.strip() for name in os.environ.get("LMKILN_IGNORE_SETTINGS", "").split(",")}
        self._values = {key: value for key, value in values.items() if key not in waived}
        self._unread = {key for key, value in self._values.items() if value is not None}

    def within(self, prefix: str) -> "Settings":
        """The keys that start so, by the rest of their names."""
        view = copy.copy(self)
        view.prefix = prefix
        return view

    def __contains__(self, key: str) -> bool:
        return self._values.get(self.prefix + key) is not None

    def __getitem__(self, key: str) -> Any:
        if key not in self:
            raise UserError(f"{self.source} lacks the setting {self.prefix}{key}.")
        return self.get(key)

    def get(self, key: str, default: Any = None) -> Any:
        self._unread.discard(self.prefix + key)
        return self._values[self.prefix + key] if key in self else default

    def matching(self, pattern: str) -> dict[str, Any]:
        """The keys that match as a whole, also those that are null."""
        keys = (key.removeprefix(self.prefix) for key in self._values if key.startswith(self.prefix))
        return {key: self.get(key) for key in keys if re.fullmatch(pattern, key)}

    def choice(self, key: str, allowed: Any, default: Any = None) -> Any:
        """A setting that is implemented only at the `allowed` values."""
        value = self.get(key, default)
        if key in self and value not in tuple(allowed):
            raise UserError(
                f"{self.source} sets {self.prefix}{key} to {str(value)[:80]}, which lmkiln does not implement."
            )
        return value

    def require(self, fixed: Mapping[str, tuple[Any, ...]]) -> None:
        for key, allowed in fixed.items():
            self.choice(key, allowed)

    def finish(self, harmless: str = "") -> None:
        """Refuse what nothing has read, except for these patterns (with spaces between them)."""
        pattern = re.compile("|".join([_DESCRIPTIVE, *harmless.split()]))
        if unknown := sorted(key[:80] for key in self._unread if not pattern.fullmatch(key))[:10]:
            raise UserError(
                f"{self.source} sets {', '.join(unknown)}, which lmkiln does not know and which may change the result. "
                f"If you are sure that it does not, set LMKILN_IGNORE_SETTINGS={','.join(unknown)}."
            )
