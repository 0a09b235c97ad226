"""All that a privacy reviewer must read. Start at `door`; docs/privacy.md gives the claim."""
