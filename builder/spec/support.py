"""What is needed to read customers' environments and recipes."""

from builder.spec.fields import Table


class Support(Table):
    pass
