"""Locked wheels to image layers. A layer is a pure function of its wheels."""
