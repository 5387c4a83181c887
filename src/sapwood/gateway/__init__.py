"""The OpenAI wire format over one internal chat call."""
