"""A TCP proxy on loopback, whose connections a test can cut or leave hanging."""

import asyncio
import contextlib
import socket
from urllib.parse import urlsplit


def with_port(url, port):
    parts = urlsplit(url)
    return parts._replace(netloc=f"{parts.netloc.rpartition('@')[0]}@127.0.0.1:{port}").geturl()


@contextlib.contextmanager
def dead_port():
    """A port that refuses connections, and that nobody else can take meanwhile."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


class Proxy:
    def __init__(self, url):
        self._target = url
        self._writers = []
        self._silent = set()
        self._pumps = set()
        self.accepted = 0
        self.mute = False  # New connections are accepted, and never answered.

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._accept, "127.0.0.1", 0)
        self.url = with_port(self._target, self._server.sockets[0].getsockname()[1])
        return self

    async def __aexit__(self, *_):
        self.close()
        await asyncio.gather(*self._pumps)

    def silence(self):
        """The open connections pass nothing on any more, not even a close. New ones work."""
        self._silent.update(self._writers)

    def cut(self):
        while self._writers:
            self._writers.pop().transport.abort()

    def close(self):
        self._server.close()
        self.cut()

    async def _accept(self, reader, writer):
        self.accepted += 1
        self._writers.append(writer)
        if self.mute:
            return
        target = urlsplit(self._target)
        far_reader, far_writer = await asyncio.open_connection(target.hostname, target.port or 5672)
        self._writers.append(far_writer)
        for ends in ((reader, far_writer), (far_reader, writer)):
            self._pumps.add(asyncio.create_task(self._pump(*ends)))

    async def _pump(self, reader, writer):
        with contextlib.suppress(OSError):
            while data := await reader.read(65536):
                if writer not in self._silent:
                    writer.write(data)
                    await writer.drain()
        if writer not in self._silent:
            writer.close()
