"""A gRPC server on the given loopback port. Its one method echoes the request after 50 ms."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

import grpc


def echo(request: bytes, context: object) -> bytes:
    time.sleep(0.05)
    return request


methods = {"Echo": grpc.unary_unary_rpc_method_handler(echo)}
server = grpc.server(
    ThreadPoolExecutor(500), [grpc.method_handlers_generic_handler("Slow", methods)]
)
server.add_insecure_port(f"127.0.0.1:{sys.argv[1]}")
server.start()
print("Serving", flush=True)
server.wait_for_termination()
