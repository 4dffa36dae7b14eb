"""The typed model of constraints/, targets and rule matching."""
