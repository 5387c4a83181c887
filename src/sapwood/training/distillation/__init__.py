"""Teachers that sit behind an endpoint, or that have another tokenizer than their student."""
