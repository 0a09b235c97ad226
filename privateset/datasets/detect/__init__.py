"""Every guess about the data. Each one ends in a field of the `ReadSpec`, a refusal or a question."""
