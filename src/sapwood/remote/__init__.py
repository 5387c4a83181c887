"""Sessions that live outside this process, and so must be paced, retried and stopped."""
