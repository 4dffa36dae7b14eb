"""What a package offers and uses, read from its files. None of its code is imported or run."""
