"""From logits to the token after each row."""
