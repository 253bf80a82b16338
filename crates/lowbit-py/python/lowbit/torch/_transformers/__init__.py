"""lowbit as a quantization method of `transformers`. The other modules here need that library."""

from importlib import metadata, util

# The name under which lowbit's quantizer, attention and experts are registered.
NAME = "lowbit"
IS_AVAILABLE = util.find_spec("transformers") is not None and int(metadata.version("transformers").split(".")[0]) >= 5
