"""Constants of the process protocol, shared by the supervisor and the backend runtime."""

PROTOCOL_VERSION = 1
SOCKET_VARIABLE = "HOSTLER_SOCKET"
ANNOUNCE_VARIABLE = "HOSTLER_ANNOUNCE_FD"
REQUEST_ID_KEY = "x-request-id"
# The runtime writes this and the id for every request. It is routine, so the supervisor only keeps it.
RECEIPT = "received request "

# The supervisor limits what comes in, so the private channel needs no limit of its own.
UNLIMITED_MESSAGES = (("grpc.max_receive_message_length", -1), ("grpc.max_send_message_length", -1))
