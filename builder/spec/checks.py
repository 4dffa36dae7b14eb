"""What the static checks know about a stack."""

from builder.spec.fields import Table


class Checks(Table):
    pass
