"""`generate --method keywords`: find the terms that many units share, measure each class, and have texts written."""
