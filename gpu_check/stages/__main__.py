"""The process of one stage.

Its arguments are its function, the folder, the device, and by the wall clock when it should end
and when it will be stopped.
"""

import faulthandler
import gc
import pkgutil
import sys
import time
from pathlib import Path

from ..results import PARTIAL_STATUS, REFUSED_STATUS, RefusedError, Results
from .run import Run

function, folder, device, end_s, stop_s = sys.argv[1:]
run = Run(Results(Path(folder)), device, float(end_s))
# The output of a stage that crashes, or that hangs until it is stopped, says where it was.
faulthandler.enable()
faulthandler.dump_traceback_later(max(float(stop_s) - time.time() - 0.5, 0.1))
stage = pkgutil.resolve_name(function)
gc.freeze()  # Garbage is collected between cases, and need not be looked for in torch's modules.
try:
    stage(run)
except RefusedError as error:
    print(error)
    sys.exit(REFUSED_STATUS)
if run.failures:
    sys.exit(f"These cases failed: {', '.join(run.failures)}.")
sys.exit(PARTIAL_STATUS if run.is_partial else 0)
