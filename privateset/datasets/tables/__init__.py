"""Tables in any format, as Arrow tables whose cells are text."""
