"""Networks: the six classifiers, the fast preset's random features, and users' own."""
