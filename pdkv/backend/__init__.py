"""The one adapter over `llm_datadist`'s API, for Huawei's module and the simulator alike."""
