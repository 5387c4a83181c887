"""Environments that a language model plays: the protocol, the built-in ones, tools and adapters."""
