"""From a user's files or Python objects to records: guess once, then read strictly.

`detect/` looks at the data and gives a frozen `ReadSpec`, or refuses. `read.py` follows that spec and converts each
record alone, through `tables/`, `images/`, `python/` and `records/`. `checks/` looks at the result, and can only refuse
it. Start at `reading.py`.
"""
