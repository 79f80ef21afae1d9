"""Being a container's first process, which inherits every orphan and must reap it."""

import os
import signal

_PASSED_ON = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)


def stay_behind_as_init() -> None:
    """Returns only in a child, which goes on as the agent. Its end is then the container's."""
    awaited = {*_PASSED_ON, signal.SIGCHLD}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    if not (agent := os.fork()):
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return
    while True:
        if (number := signal.sigwait(awaited)) != signal.SIGCHLD:
            os.kill(agent, number)
            continue
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == agent:
                status = os.waitstatus_to_exitcode(ended[1])
                os._exit(status if status >= 0 else 128 - status)
