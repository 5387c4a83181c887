"""The `judge` reward (LLM as a judge), and the measurement of a judge against labelled episodes."""
