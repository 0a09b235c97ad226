"""What the experiment scripts share: describing a table, measuring its cells, and rendering it."""
