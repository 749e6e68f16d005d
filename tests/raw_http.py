"""Both ends of the relay as bare sockets on loopback, for tests of the exact bytes."""

import socket
from contextlib import ExitStack, suppress
from http.client import HTTPResponse

OK = b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\nconnection: close\r\n\r\nok"


def chunk(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


class Peer:
    def __init__(self, connection):
        connection.settimeout(10)
        self.socket, self.send, self.close = connection, connection.sendall, connection.close

    def read_until(self, ending):
        data = bytearray()
        while not data.endswith(ending):
            byte = self.socket.recv(1)
            assert byte, f"closed after {data[-200:]!r}"
            data += byte
        return bytes(data)

    def head(self):
        """The first line and the header lines."""
        return self.read_until(b"\r\n\r\n").split(b"\r\n")[:-2]

    def rest(self):
        """All that comes until the other side hangs up."""
        data = bytearray()
        with suppress(ConnectionResetError):
            while piece := self.socket.recv(1 << 20):
                data += piece
        return bytes(data)

    def reply(self):
        with HTTPResponse(self.socket) as response:
            response.begin()
            return response.status, response.read()


class Listener(ExitStack):
    """Plays an upstream or a forward proxy, and closes the sockets of a test at its end."""

    def __init__(self):
        super().__init__()
        self.socket = socket.create_server(("127.0.0.1", 0), backlog=512)
        self.socket.settimeout(10)
        self.port = self.socket.getsockname()[1]
        self.address = f"127.0.0.1:{self.port}"

    def accept(self, tls=None):
        connection = self.enter_context(self.socket.accept()[0])
        return Peer(self.enter_context(tls.wrap_socket(connection, server_side=True)) if tls else connection)

    def ask(self, relay, first_line=b"GET / HTTP/1.1", *headers, body=b""):
        """Send a request to the relay, and return the client."""
        client = Peer(self.enter_context(socket.create_connection(("127.0.0.1", relay.port))))
        length = [b"content-length: %d" % len(body)] if body else []
        client.send(b"\r\n".join([first_line, b"host: relay", *headers, *length, b"", body]))
        return client
