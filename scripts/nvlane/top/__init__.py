"""The code behind top.py.

figures.py turns two readings of the target into rates, tables.py lays those out as text, and screen.py shows
that text live.
"""
