"""Package indexes: listings, wheel facts by ranged reads, and their cache."""
