"""The daemon's life: alone, as one rank of several, and under launchd."""
