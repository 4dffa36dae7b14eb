"""gpubake. The public Python API is `builder.api`; every other module is internal."""

__version__ = "0.4.3"
