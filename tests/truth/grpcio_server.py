"""A grpcio server that prints each effect, and then fails in the way that the method names."""

import os
import sys
import time
from concurrent import futures

import grpc


class Handler(grpc.GenericRpcHandler):
    def service(self, call):
        def handle(messages, context):
            if call.method.endswith("/Refuses"):
                context.abort(grpc.StatusCode.NOT_FOUND, "no such order")
            next(messages)
            os.write(1, call.method.encode() + b"\n")
            match call.method.split("/")[2]:
                case "RefusesSecond":
                    next(messages)
                    context.abort(grpc.StatusCode.INVALID_ARGUMENT, "bad line")
                case "LargeReply":
                    return bytes(2000)
                case "Raises":
                    raise RuntimeError("after the effect")
                case "Slow":
                    time.sleep(5)
                case "Dies":
                    os._exit(0)
            return b""

        if call.method.endswith("Second"):
            return grpc.stream_unary_rpc_method_handler(handle)
        return grpc.unary_unary_rpc_method_handler(lambda one, context: handle(iter([one]), context))


options = [("grpc.max_send_message_length", 1000)]
server = grpc.server(futures.ThreadPoolExecutor(8), [Handler()], options=options)
print(server.add_insecure_port("127.0.0.1:0"), flush=True)
server.start()
sys.stdin.read()
os._exit(0)
