"""What torchrun starts for a rank. It gives its variables to the supervisor, which starts the real rank with them."""

import json
import os
import socket

if __name__ == "__main__":
    with socket.socket(socket.AF_UNIX) as supervisor:
        supervisor.connect(os.path.join(os.environ["TRAINER_NODE_FOLDER"], "socket"))
        supervisor.sendall(json.dumps({"kind": "stand-in", "env": dict(os.environ)}).encode() + b"\n")
        supervisor.recv(1)
