"""What rows cost and earn on this machine, and how many to verify."""
