"""The door and the accounting. Start at `door`; docs/privacy.md gives the claim, and all else that it rests on."""
