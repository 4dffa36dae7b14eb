"""From a target to a verified lock, or to an explanation of why there is none."""
