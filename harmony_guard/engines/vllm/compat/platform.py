"""For the stand-in's platform, which vLLM loads before the rest of itself."""

from vllm.exceptions import VLLMValidationError
from vllm.platforms.interface import Platform, PlatformEnum
from vllm.plugins import PLATFORM_PLUGINS_GROUP, load_plugins_by_group
