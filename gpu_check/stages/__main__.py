"""The process of one stage.

Its arguments are its function, the folder, the device, and by the wall clock when it should end
and when it will be stopped.
"""

import faulthandler
import gc
import os
import pkgutil
import signal
import sys
import threading
import time
from pathlib import Path

from ..results import PARTIAL_STATUS, REFUSED_STATUS, RefusedError, Results
from .run import Run


def _end_with_driver(pipe: int) -> None:
    """The driver never writes to this pipe, so it is read only once the driver is gone."""
    os.read(pipe, 1)
    os.killpg(os.getpid(), signal.SIGKILL)


threading.Thread(target=_end_with_driver, args=[os.dup(0)], daemon=True).start()
function, folder, device, end_s, stop_s = sys.argv[1:]
run = Run(Results(Path(folder)), device, float(end_s))
# The output of a stage that crashes, or that hangs until it is stopped, says where it was.
faulthandler.enable()
faulthandler.dump_traceback_later(max(float(stop_s) - time.time() - 0.5, 0.1))
gc.disable()
stage = pkgutil.resolve_name(function)
gc.freeze()  # Garbage is collected between cases, and need not be looked for in torch's modules.
gc.enable()
try:
    stage(run)
except RefusedError as error:
    print(error)
    status = REFUSED_STATUS
else:
    status = PARTIAL_STATUS if run.is_partial else 0
if run.failures:
    print(f"These cases failed: {', '.join(run.failures)}.")
    status = 1
sys.stdout.flush()
os._exit(status)  # All is saved. Unloading torch is slow, and its GPU libraries may hang or crash.
