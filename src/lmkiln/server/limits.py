"""What one request, and all of them together, may ask for."""

BODY_BYTES = 4 << 20
UNKNOWN_FIELDS = 100
CHOICES = 16  # n
SEQUENCES = 64  # prompts times n, in one request
QUEUE = 256  # sequences being written or waiting, over all requests
JOBS = 32  # other requests being computed or waiting
NEW_TOKENS = 1 << 20
LOGPROBS = 1 << 24  # sequences times tokens times entries for each, in one request: 128 MB
TEXTS = 2048  # to embed or match
MATCHES = 100
INSPECTED_TOKENS = 512
MARKDOWN_CHARACTERS = 100_000
PREFIX_CACHE_BYTES = 512 << 20
IDLE_SECONDS = 15.0  # for a client to send its body, or to take the next part of a reply
SHUTDOWN_SECONDS = 120  # for the requests in flight
