"""A part's process. It imports the part's module, and then waits on its standard input for its turn."""

import faulthandler
import os
import pickle
import pkgutil
import sys
import traceback


def run(target: str) -> None:
    function = pkgutil.resolve_name(target)
    job, arguments = pickle.load(sys.stdin.buffer)
    faulthandler.dump_traceback_later(0.95 * job.seconds)  # so that the log shows where a hang is
    function(job, **arguments)


if __name__ == "__main__":
    faulthandler.enable()
    # `os._exit` skips the libraries' own clean-up, which can be slow or hang.
    try:
        run(sys.argv[1])
    except Exception:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)
