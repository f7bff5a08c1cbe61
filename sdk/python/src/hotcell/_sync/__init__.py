"""The synchronous client. Only `runtime.py` is written by hand."""
