"""Grammars that hold a reply to a schema."""
