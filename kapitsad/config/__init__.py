"""The settings, the values that they take, and the home folder."""
