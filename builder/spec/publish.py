"""How releases are tagged."""

from builder.spec.fields import Table


class Publish(Table):
    pass
