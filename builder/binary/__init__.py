"""Facts about ELF files and fatbins. Nothing here reads beyond the bytes it is given."""
