#!/bin/sh
# Lists the calls, then asks for a whole answer and a streamed one. Usage: grpcurl.sh [HOST:PORT]
set -eu
server=${1:-127.0.0.1:50051}

call() {
  grpcurl -plaintext -H "authorization: Bearer ${LONGLEAF_API_KEY:-none}" -d "$2" \
    "$server" "longleaf.v1.Longleaf/$1"
}

grpcurl -plaintext "$server" list longleaf.v1.Longleaf

call Generate '{
  "chat": {"messages": [{"role": "user", "content": "What is the capital of France?"}]},
  "sampling": {"temperature": 0}, "max_tokens": 32
}'

call GenerateStream '{"text": "One, two, three,", "max_tokens": 4}'
