"""Pictures, plots, HTML pages and READMEs, made from plain data."""
