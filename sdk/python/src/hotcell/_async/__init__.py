"""The asynchronous client. `sdk/generate.py` makes the synchronous one from it."""
