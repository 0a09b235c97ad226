"""Converting one record: its file, its cell or its value.

A function here is given one record and the options, and keeps nothing between calls. It may add to a count of notices,
and never reads one. Only `pixels.py` takes several records at once, from an array.
"""
