"""The program that hands a watcher's offer to an agent that waits to restart: `again ADDRESS`, with that as input.

It is sent as text. Every restart waits for it, and importing `socket` would take longer than Python takes to start.
"""

import _socket
import sys

AGENT_TIMEOUT = 15

if __name__ == "__main__":
    agent = _socket.socket(_socket.AF_UNIX)
    agent.settimeout(AGENT_TIMEOUT)
    agent.connect(f"\0{sys.argv[2]}")
    agent.sendall(sys.stdin.buffer.readline())
    sys.stdout.buffer.write(agent.recv(64))
