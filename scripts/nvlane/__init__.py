"""The code behind rpc.py and adq.py. It needs only the standard library."""
