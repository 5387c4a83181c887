"""The Python functions that `sapwood` exports."""
