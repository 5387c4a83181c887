"""Conversations as the chat APIs write them, for the gateway and for logged and recorded calls."""
