"""What an environment holds, read from a lock, an image, a folder or a paste."""
