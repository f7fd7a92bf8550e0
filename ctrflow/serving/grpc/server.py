"""Starting a worker's gRPC server, with its limits on connections and messages."""

import grpc

from ctrflow.serving.grpc.methods import GrpcMethods
from ctrflow.serving.protocol.limits import HEADER_SECONDS, IDLE_SECONDS, MAX_BODY_BYTES, MAX_HEADER_BYTES
from ctrflow.serving.runtime.service import Service

MAX_CONCURRENT_CALLS = 8192


async def start_grpc(service: Service, address: str, max_connections: int) -> grpc.aio.Server:
    """Listen on `address`. Every worker binds the same port, and the kernel shares the connections out."""
    options = [
        ("grpc.so_reuseport", 1),
        ("grpc.max_allowed_incoming_connections", max_connections),
        ("grpc.max_receive_message_length", MAX_BODY_BYTES),
        ("grpc.max_metadata_size", MAX_HEADER_BYTES),
        ("grpc.absolute_max_metadata_size", MAX_HEADER_BYTES),
        ("grpc.server_handshake_timeout_ms", 1000 * HEADER_SECONDS),
        ("grpc.max_connection_idle_ms", 1000 * IDLE_SECONDS),
        ("grpc.keepalive_time_ms", 1000 * IDLE_SECONDS),  # pings find the open streams of vanished clients
    ]
    server = grpc.aio.server(
        handlers=[GrpcMethods(service).handler()],
        options=options,
        maximum_concurrent_rpcs=MAX_CONCURRENT_CALLS,
    )
    server.add_insecure_port(address)
    await server.start()
    return server
