"""The layers of a pass, in built-in operations."""
