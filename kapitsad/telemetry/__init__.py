"""What the process tells people: logs, metrics and printed tables."""
