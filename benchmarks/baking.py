"""The first start of an image with baked kernels, against the same image with empty caches."""

import dataclasses

from benchmarks.measure import Figure, measured
from builder.checks.live import kernels
from builder.checks.live.session import ProbeSession
from builder.engine import containers
from builder.engine.engine import Engine
from builder.errors import CannotRun
from builder.inventory.opening import open_subject
from builder.spec.lock import Lock
from builder.spec.model import Spec


def first_start(engine: Engine, spec: Spec, lock: Lock, image: str) -> Figure:
    """Each side is one new container on an empty volume, which runs the programs under [smoke.baked]."""
    with open_subject(image, engine=engine) as subject:
        inventory, symbols = subject.inventory, subject.driver_symbols()

    def seconds(env: dict[str, str]) -> float:
        smoke = spec.smoke.model_copy(update={"env": spec.smoke.env | env, "seconds": 1800})
        session = ProbeSession(
            engine, image, dataclasses.replace(spec, smoke=smoke), lock.target, inventory, symbols
        )
        with containers.volume(engine, 7200) as volume, measured() as usage:
            results = session.run(kernels.tasks(session, "baked"), volume=volume)
        failures = [f for name, each in results.items() for f in kernels.judge(session, name, each, "baked")]
        if failures:
            raise CannotRun("the baked programs do not run", details=[each.message for each in failures])
        return usage.seconds

    work = f"The baked kernels at first start, on a simulated {lock.target.gpu}"
    return Figure(work, seconds({}), "s", seconds({"GPUBAKE_PREPARE_CACHES": "0"}), "empty caches", 0.1)
