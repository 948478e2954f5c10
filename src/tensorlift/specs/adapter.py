"""The files of a PEFT adapter, which the cache fingerprints and the frontend reads."""

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
