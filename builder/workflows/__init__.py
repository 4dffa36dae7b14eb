"""What each command does, with no printing."""
