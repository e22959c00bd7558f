"""From guesses to a tree, and from the picks to the accepted path."""
