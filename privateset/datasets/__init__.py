"""From a user's files or Python objects to records: guess once, then read strictly.

`detect/` looks at the data and gives a frozen `ReadSpec`, or refuses. `read.py` follows that spec. Its readers, in
`tables/`, `images/` and `python/`, find each record, `convert/` converts it alone, and `records/` collects the results.
`checks/` looks at those, and can only refuse them. Start at `reading.py`.
"""
