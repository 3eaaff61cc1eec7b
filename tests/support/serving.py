"""An HTTP server of the test's own, on loopback."""

import contextlib
import http.server
import threading


@contextlib.contextmanager
def serving(handler):
    """Gives its URL."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
