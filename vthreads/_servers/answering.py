"""One HTTP/1 request, from its `environ` to its line in the access log."""

from datetime import timedelta
from typing import Any

from gunicorn import config, glogging
from gunicorn.http import wsgi
from gunicorn.workers.base_async import ALREADY_HANDLED

from vthreads._os.unpatched import monotonic
from vthreads._servers.isolation import name_thread
from vthreads._servers.response import Response, is_customized


class Answerer:
    """It reads gunicorn's settings once, because each reading is slow."""

    def __init__(self, worker: Any) -> None:
        self._worker, cfg, log = worker, worker.cfg, worker.log
        self.keepalive: float = cfg.keepalive
        has_own_logger = getattr(log.access, "__func__", None) is not glogging.Logger.access
        self._logs = has_own_logger or getattr(log, "access_log_enabled", True)
        self._has_hook = cfg.post_request is not config.PostRequest.default
        self.shows_request = self._logs or self._has_hook  # Other code then looks at `request`.

    def answer_parsed(self, request: Any, sock: object, address: object, server: object) -> bool:
        """As `answer`, for a request that gunicorn has parsed."""
        worker = self._worker
        name_thread(request.method, request.path)
        try:
            worker.cfg.pre_request(worker, request)
            response, environ = wsgi.create(request, sock, address, server, worker.cfg)
        except BaseException:
            self._call_hook(request, {}, None)
            raise
        if not is_customized():
            response.__class__ = Response
        environ["wsgi.multithread"] = True
        return self.answer(request, environ, response)

    def answer(self, request: Any, environ: dict[str, Any], response: Any) -> bool:
        """Run the app and send what it gives. Return whether the connection may stay open."""
        worker, began = self._worker, monotonic()
        try:
            worker.nr += 1
            if worker.nr >= worker.max_requests and worker.alive:
                worker.log.info("Autorestarting worker after current request.")
                worker.alive = False
            if not (worker.alive and self.keepalive):
                response.force_close()
            result = worker.wsgi(environ, response.start_response)
            if result is ALREADY_HANDLED:
                return not (response.must_close or request.should_close())
            try:
                if isinstance(result, environ["wsgi.file_wrapper"]):
                    response.write_file(result)
                else:
                    for piece in result:
                        response.write(piece)
                response.close()
            finally:
                try:
                    if self._logs:
                        took = timedelta(seconds=monotonic() - began)
                        worker.log.access(response, request, environ, took)
                finally:
                    if hasattr(result, "close"):
                        result.close()
            return not response.should_close()
        except (OSError, StopIteration):  # A WebSocket library ends with one of these.
            raise
        except BaseException:
            if not response.headers_sent:
                raise
            worker.log.exception("Error handling request")  # It is too late for an error page.
            return False
        finally:
            if self._has_hook:
                self._call_hook(request, environ, response)

    def _call_hook(self, request: object, environ: object, response: object) -> None:
        try:
            self._worker.cfg.post_request(self._worker, request, environ, response)
        except Exception:
            self._worker.log.exception("Exception in post_request hook")
