"""Tasks that are worked on in a sandbox's shell, and graded there by tests that the agent never sees."""
