"""A grpcio server or client. Messages are protobuf StringValues of under 128 bytes."""

import json
import sys
import threading
import time
from concurrent import futures

import grpc

OPTIONS = [("grpc.enable_http_proxy", 0)]
encode = lambda text: b"\n" + bytes([len(text)]) + text.encode()
decode = lambda data: data[2:].decode()


def serve():
    """Takes each message as a script: one step for each attempt, and then an answer."""
    attempts = {}

    def handle(script, context):
        earlier = attempts.get(script, 0)
        attempts[script] = earlier + 1
        step, *pushback = (script.split()[earlier:] or ["answer"])[0].split(":")
        if step == "answer":
            return f"{earlier} {context.time_remaining():.3f}"
        if step in ("late", "stall"):
            context.send_initial_metadata([("started", "yes")])
        if step in ("hang", "stall"):
            over = threading.Event()
            context.add_callback(over.set)
            over.wait(20)
            return ""
        context.set_trailing_metadata([("grpc-retry-pushback-ms", wait) for wait in pushback])
        context.abort(grpc.StatusCode.UNAVAILABLE, "as scripted")

    method = grpc.unary_unary_rpc_method_handler(handle, decode, encode)
    handler = grpc.method_handlers_generic_handler("test.Ledger", {"Put": method})
    server = grpc.server(futures.ThreadPoolExecutor(8), [handler])
    print(server.add_insecure_port("127.0.0.1:0"), flush=True)
    server.start()
    sys.stdin.read()


def call(address, timeout):
    """Calls with up to four attempts, and prints the code and the milliseconds taken."""
    policy = {
        "maxAttempts": 4,
        "initialBackoff": "0.01s",
        "maxBackoff": "0.01s",
        "backoffMultiplier": 1,
        "retryableStatusCodes": ["UNAVAILABLE"],
    }
    config = json.dumps({"methodConfig": [{"name": [{}], "retryPolicy": policy}]})
    channel = grpc.insecure_channel(address, OPTIONS + [("grpc.service_config", config)])
    grpc.channel_ready_future(channel).result(20)
    start, code = time.monotonic(), "OK"
    try:
        channel.unary_unary("/test.Ledger/Put", encode, decode)("entry", timeout=float(timeout))
    except grpc.RpcError as error:
        code = error.code().name
    print(code, round((time.monotonic() - start) * 1000))


call(*sys.argv[1:]) if sys.argv[1:] else serve()
