"""The OpenAI and Anthropic wire formats, over one internal call."""
