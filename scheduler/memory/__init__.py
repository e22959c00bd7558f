"""Who holds device memory, and what is kept of earlier conversations."""
