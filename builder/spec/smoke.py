"""What the checks that run containers know about a stack."""

from builder.spec.fields import Table


class Smoke(Table):
    pass
