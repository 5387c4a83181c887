"""Writing a model as a GGUF file, which llama.cpp and Ollama run."""
