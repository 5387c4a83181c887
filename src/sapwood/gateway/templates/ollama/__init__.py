"""Ollama's Modelfile, with a Go template that is derived from what the trained Jinja template renders."""
