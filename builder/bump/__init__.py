"""`diff` and `bump`: what differs between two environments, and what that does to a recipe."""
