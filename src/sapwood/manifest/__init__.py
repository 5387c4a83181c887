"""The manifest: its schema, and reading it from files and overrides."""
