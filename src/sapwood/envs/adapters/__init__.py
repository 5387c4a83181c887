"""Other projects' environments, in Sapwood's protocol."""
