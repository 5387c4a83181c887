"""vLLM and SGLang as the sampler."""
