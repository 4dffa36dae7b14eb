from tests.support.live import sample, samples  # noqa: F401
