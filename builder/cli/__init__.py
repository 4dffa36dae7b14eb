"""The command line: one thin file per command. All printing happens here."""
