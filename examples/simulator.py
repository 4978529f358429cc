"""An outside simulator for socket-v1, using only the standard library: a puck to bring to rest.

plugrl-async socket-v1 --num-envs 1 --env.port 11111
python examples/simulator.py 11111
"""

import json
import random
import socket
import sys
import time


def connect(port):
    for _ in range(600):
        try:
            return socket.create_connection(("127.0.0.1", port))
        except ConnectionRefusedError:
            time.sleep(0.1)
    raise SystemExit(f"Nothing listens on port {port}. Start plugrl-async socket-v1 first.")


def simulate(link):
    def send(**message):
        link.sendall(json.dumps(message).encode())

    def receive_action():
        text = b""
        while not text.endswith(b"}"):
            if not (data := link.recv(4096)):
                raise ConnectionError
            text += data
        return json.loads(text)["action"]

    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    send(actionCount=1, observationCount=2)
    while True:
        position, speed = random.uniform(-1, 1), 0.0
        send(observation=[position, speed])
        for step in range(1, 51):
            speed += 0.05 * receive_action()[0]
            position += 0.1 * speed
            fell = abs(position) > 2
            send(
                observation=[position, speed],
                reward=-abs(position),
                terminated=fell,
                truncated=step == 50,
                extraValueNames=["speed"],
                extraValues=[abs(speed)],
            )
            if fell:
                break


if __name__ == "__main__":
    with connect(int(sys.argv[1])) as link:
        try:
            simulate(link)
        except ConnectionError:
            print("The collector has left.")
