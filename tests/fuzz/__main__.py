"""python -m tests.fuzz TARGET… [--seconds S] [--cases N] [--first SEED]

A case must work or raise NbllmError, within the limits on time and memory. Its seed repeats it.
"""

import argparse
import contextlib
import faulthandler
import logging
import random
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter

from nbllm import NbllmError, host
from tests.fuzz.targets import TARGETS

#: The first case of a kind may have to compile kernels.
SECONDS_PER_CASE, MEMORY = 60, 3 * 2**30


def fuzz(name, seeds, seconds):
    case, outcomes, faults, started = TARGETS[name](), Counter(), {}, time.monotonic()
    for seed in seeds:
        if time.monotonic() - started > seconds:
            break
        print(name, seed, end=" \r", file=sys.stderr)  # which a crash leaves on the screen
        faulthandler.dump_traceback_later(SECONDS_PER_CASE, exit=True)
        try:
            case(random.Random(seed))
            outcomes["worked"] += 1
        except NbllmError:
            outcomes["refused"] += 1
        except Exception as error:
            outcomes["failed"] += 1
            ours = [x for x in traceback.extract_tb(error.__traceback__) if "site-packages" not in x.filename]
            faults.setdefault(f"{ours[-1].filename}:{ours[-1].lineno}", f"seed {seed}: {error!r:.200}")
    faulthandler.cancel_dump_traceback_later()
    print(
        f"{name}: {dict(outcomes)} in {time.monotonic() - started:.0f} s, peak {host.peak_memory() >> 20} MiB"
    )
    for place, fault in faults.items():
        print(f"  {place}, {fault}")
    return bool(faults) or not outcomes["refused"]


parser = argparse.ArgumentParser(usage=__doc__)
parser.add_argument("targets", nargs="+", choices=TARGETS)
parser.add_argument("--seconds", type=float, default=600)
parser.add_argument("--cases", type=int, default=10**9)
parser.add_argument("--first", type=int, default=0)
arguments, failed = parser.parse_args(), False
faulthandler.enable()
logging.disable()
warnings.simplefilter("error", RuntimeWarning)  # NumPy's would reach the user's terminal
if sys.platform == "linux":
    import resource

    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
for target in arguments.targets:
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        failed |= fuzz(target, range(arguments.first, arguments.first + arguments.cases), arguments.seconds)
sys.exit(failed)
