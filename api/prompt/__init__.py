"""From a conversation to its tokens."""
