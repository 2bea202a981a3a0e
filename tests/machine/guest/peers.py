"""The TLS servers and clients on either side of the gateway."""

import contextlib
import ctypes
import http.client
import http.server
import os
import socket
import ssl
import threading

from trial import PATIENCE, sh, wait_until

CERTIFICATE, KEY = "/tmp/cert.pem", "/tmp/key.pem"
SHOP = "shop.example.com"


def make_certificate():
    sh(f"openssl req -x509 -newkey ed25519 -nodes -subj /CN={SHOP} -out {CERTIFICATE} -keyout {KEY}")


@contextlib.contextmanager
def inside(namespace):
    """Sockets that are made meanwhile belong to this network namespace."""

    def enter(file):
        assert ctypes.CDLL(None).setns(file.fileno(), 0) == 0

    with open("/proc/thread-self/ns/net") as home, open(f"/run/netns/{namespace}") as there:
        enter(there)
        try:
            yield
        finally:
            enter(home)


def serve(address, name):
    """Starts an HTTPS server that answers a GET with `name`, and a POST with its body."""

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            self.answer(f"{name}\n".encode())

        def do_POST(self):
            self.answer(self.rfile.read(int(self.headers["Content-Length"])))

        def answer(self, body):
            self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))

    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(CERTIFICATE, KEY)
    server = http.server.ThreadingHTTPServer(address, Handler)
    server.socket = tls.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
    # A client sees any failure that matters.
    server.handle_error = lambda *_: None
    threading.Thread(target=server.serve_forever, daemon=True).start()


class Client:
    """One TLS connection through the gateway, which is never made again behind the caller's back."""

    def __init__(self, address=("127.0.0.1", 443), host=SHOP):
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        tls.check_hostname = False
        tls.verify_mode = ssl.CERT_NONE
        self.http = http.client.HTTPConnection(host)
        self.http.auto_open = False
        self.http.sock = tls.wrap_socket(socket.create_connection(address, PATIENCE), server_hostname=host)

    def ask(self, method="GET", body=None):
        self.http.request(method, "/", body)
        answer = self.http.getresponse()
        assert answer.status == 200, answer.status
        return answer.read()

    def echo(self, size=1 << 16):
        sent = os.urandom(size)
        assert self.ask("POST", sent) == sent

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self.http.close()


def who_serves(*arguments, **options):
    with Client(*arguments, **options) as client:
        return client.ask().decode().strip()


class Traffic:
    """Repeats `action` from before a block until after it. The block fails if any repetition does."""

    def __init__(self, action, pause=0.1):
        self.action = action
        self.pause = pause
        self.count = 0
        self.failures = []
        self.is_over = threading.Event()
        self.thread = threading.Thread(target=self.repeat, daemon=True)

    def repeat(self):
        while not self.is_over.wait(self.pause):
            try:
                self.action()
            except Exception as failure:
                self.failures.append(failure)
            self.count += 1

    def wait_for_more(self):
        enough = self.count + 2
        wait_until("there is more traffic", lambda: self.count >= enough, self.pause)

    def __enter__(self):
        self.thread.start()
        self.wait_for_more()
        return self

    def __exit__(self, *_):
        self.wait_for_more()
        self.is_over.set()
        self.thread.join()
        assert not self.failures, f"{len(self.failures)} of {self.count} failed: {self.failures[:5]}"
