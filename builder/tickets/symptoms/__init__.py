"""From the error lines of a ticket to their cause."""
