"""The methods. A method learns about the records only through `PrivateData.release`."""
