"""Index assembly, tags, SBOMs, notes and pins in other files."""
