"""`sapwood record`: a proxy between an agent and its provider, which keeps the agent's episodes.

`proxy` passes each request on to the `provider`, and copies the bodies of a chat call into a `capture`. The
`recorder` reads that as a call in a thread of its own, and the `store` joins it to its episode on the disk.
"""
