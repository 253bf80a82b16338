"""Reads the keys of a GGUF file as llama.cpp does."""

from typing import Any

import lowbit


class Keys:
    """The keys under an architecture's name that have not been read yet."""

    def __init__(self, file: lowbit.GgufFile, architecture: str) -> None:
        self.file, self.prefix = file, f"{architecture}."
        self.left = {
            key.removeprefix(self.prefix): value for key, value in file.metadata.items() if key.startswith(self.prefix)
        }

    def take(self, key: str, default: float | None = None) -> Any:
        value = self.left.pop(key, default)
        if not isinstance(value, int | float) or value <= 0:
            raise ValueError(f"the key {self.prefix}{key} is {value}, not a positive number")
        return value

    def take_factor(self, key: str, default: float = 1.0) -> float:
        """To llama.cpp, a factor of zero is one that is not set."""
        return float(self.left.pop(key, 0) or default)

    def take_for_each(self, key: str, layers: int) -> list[int]:
        """A size that is given once, or for each layer."""
        return list(self.left.pop(key)) if isinstance(self.left.get(key), list) else [self.take(key)] * layers

    def take_window(self, context: int) -> int | None:
        """A window of zero, or one that holds the whole context, is none."""
        window = self.left.pop("attention.sliding_window", 0)
        return window if 0 < window < context else None

    def take_layer_types(self, kind: str, list_key: str, period_key: str, period: int, layers: int) -> list[str]:
        """A list says which layers are of `kind`. Without one, the last of each period has full attention."""
        listed = self.left.pop(list_key) if isinstance(self.left.get(list_key), list) else None
        period = self.take(period_key, period)
        flags = listed or [(layer + 1) % period for layer in range(layers)]
        return [kind if flag else "full_attention" for flag in flags[:layers]]
