"""Clipping, noise and accounting: the code on which the guarantee rests. docs/privacy.md states the claim.

Read the modules in this order:

1. `private_data` charges for a query, samples units, and returns clipped and noised sums. `query` says what a query is.
2. `records`, `clipping` and `noise` are the parts of one such answer.
3. `stages` describes what a run spends, and `accounting` turns that description into ε.
4. `journal` keeps one run's charges on disk. `ledger` and `ledger_file` add up the runs on one dataset.
5. `size` is the first query of a run. `gradients`, `layerwise` and `isolation` make the query for a network's gradient.

The other modules see no record. They work out noise schedules, and what a release's statement says.
"""
