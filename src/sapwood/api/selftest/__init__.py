"""`sapwood selftest`: whether the built-in engine is right on this device, and how fast."""
