"""A payments service that knows nothing of keys. It prints its port, and then each order that it charges."""

import json
import os
import random
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs


class Charges(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
        order = form["description"][0]
        os.write(1, f"{order}\n".encode())
        time.sleep(random.uniform(0, 0.1))
        if random.random() < 0.05:
            self.close_connection = True
            return
        body = json.dumps({"id": f"ch_{order}", "object": "charge"}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, *_):
        """A gateway that is killed resets its connections."""


server = Server(("127.0.0.1", 0), Charges)
print(server.server_port, flush=True)
server.serve_forever()
