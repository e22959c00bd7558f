"""Which models exist, where they come from, and how one is loaded."""
