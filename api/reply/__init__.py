"""From a reply's text to its reasoning, answer and calls."""
