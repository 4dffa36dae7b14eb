"""The one reader of other people's files. It yields their images, and the commands that run in each."""
