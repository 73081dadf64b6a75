#!/usr/bin/env python3
"""Stores a document once, then streams answers about it. Usage: grpc_chat.py [HOST:PORT]"""

import os
import sys
import uuid
from pathlib import Path

import grpc

# grpcio-tools compiles the .proto files as they are imported, from the folder above proto/.
sys.path.append(str(Path(__file__).resolve().parent.parent))
messages, services = grpc.protos_and_services("proto/longleaf.proto")

server = sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:50051"
stub = services.LongleafStub(grpc.insecure_channel(server))
key = [("authorization", "Bearer " + os.environ.get("LONGLEAF_API_KEY", "none"))]

name = f"example-{uuid.uuid4()}"
document = {"role": "system", "content": "Ada lives in Paris. She keeps three cats."}
create = messages.CreateContextRequest(name=name, chat={"messages": [document]})
stub.CreateContext(create, metadata=key)

for question in ["Where does Ada live?", "How many cats does Ada keep?"]:
    request = messages.GenerateRequest(
        context={"name": name},
        chat={"messages": [{"role": "user", "content": question}]},
        sampling={"temperature": 0},
        max_tokens=32,
    )
    for piece in stub.GenerateStream(request, metadata=key):
        for choice in piece.choices:
            print(choice.text, end="", flush=True)
    print()

stub.DeleteContext(messages.DeleteContextRequest(name=name), metadata=key)
