"""From locks to a Dockerfile."""
