"""Methods. Each holds a `PrivateData` and learns of the records only through its `release`."""
