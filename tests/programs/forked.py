"""`python -m MODULE` as a fork of a server that has made the imports: a quarter of the cost."""

import multiprocessing
import os
import runpy
import sys

_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(
    ["pytest", "bus.cli.run", "bus.transport.rabbitmq", "pydantic.plugin._loader"]
)


class Forked:
    """As much of Popen as the benchmarks use."""

    def __init__(self, arguments, env, log):
        log.touch()
        self._process = _SERVER.Process(target=_run, args=(arguments, env, log))
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self):
        self._process.join()

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)


def _run(arguments, env, log):
    os.environ.clear()
    os.environ.update(env)
    sys.stdout = sys.stderr = log.open("w", buffering=1)
    sys.argv = list(arguments[1:])
    runpy.run_module(arguments[1], run_name="__main__")
