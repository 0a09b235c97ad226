"""The methods for text. Like the others, they learn about the records only through `PrivateData.release`."""
