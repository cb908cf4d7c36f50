"""An HTTP server and a MongoDB server that echo a token, after the delay that they are told."""

import contextlib
import http.server
import socketserver
import struct
import threading
import time

_HEADER = struct.Struct("<iiii")  # The length, the id, the id that is answered and the operation.
_REPLY, _QUERY, _MESSAGE = 1, 2004, 2013
_HELLO = {"ok": 1, "ismaster": True, "minWireVersion": 0, "maxWireVersion": 25}


class Http(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        _, token, delay = self.path.split("/")
        time.sleep(float(delay) / 2)
        self.send_response(200)
        self.send_header("Content-Length", str(len(token)))
        self.end_headers()
        time.sleep(float(delay) / 2)
        self.wfile.write(token.encode())

    def log_message(self, *args):
        pass


class Mongo(socketserver.StreamRequestHandler):
    def handle(self):
        bson = self.server.bson
        while header := self.rfile.read(_HEADER.size):
            length, number, _, operation = _HEADER.unpack(header)
            body = self.rfile.read(length - _HEADER.size)
            if operation == _QUERY:  # Only a connection's first greeting comes this way.
                time.sleep(0.002)
                kind, reply = _REPLY, struct.pack("<iqii", 0, 0, 0, 1) + bson.encode(_HELLO)
            else:
                command = bson.decode(body[5:])
                time.sleep(command.get("delay", 0))
                answer = {**_HELLO, "token": command.get("echo")}
                kind, reply = _MESSAGE, bytes(5) + bson.encode(answer)
            self.wfile.write(_HEADER.pack(_HEADER.size + len(reply), 0, number, kind) + reply)


class Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 128

    def finish_request(self, *args):
        with contextlib.suppress(ConnectionError):  # A client has run out of time.
            super().finish_request(*args)


@contextlib.contextmanager
def serving(handler, **attributes):
    """Give the port."""
    with Server(("127.0.0.1", 0), handler) as server:
        vars(server).update(attributes)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()
