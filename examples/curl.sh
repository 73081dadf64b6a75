#!/bin/sh
# A whole chat answer, then a streamed completion. Usage: curl.sh [HOST:PORT]
set -eu
server=${1:-127.0.0.1:8000}

post() {
  curl --silent --show-error --fail-with-body --no-buffer "http://$server$1" --data "$2" \
    --header "Content-Type: application/json" \
    --header "Authorization: Bearer ${LONGLEAF_API_KEY:-none}"
  echo
}

post /v1/chat/completions '{
  "messages": [{"role": "user", "content": "What is the capital of France?"}],
  "temperature": 0, "max_tokens": 32
}'

post /v1/completions '{
  "prompt": "One, two, three,", "temperature": 0, "max_tokens": 4, "stream": true
}'
