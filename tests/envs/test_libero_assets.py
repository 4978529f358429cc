"""The download of LIBERO's assets, from a local server that answers as Hugging Face does."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

FILES = {"scenes/kitchen.xml": b"<scene/>", "stable_hope_objects/milk.obj": b"v 0 0 0\n" * 9}
COMMIT = "a" * 40
FOLDER = Path(".cache/libero/assets")
FETCH = """from pathlib import Path
from plugrl_async.envs.robots.libero_assets import fetch_assets
fetch_assets(Path("package"), verify=True)"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path, hub = self.path.partition("?")[0], self.server
        name = path.partition(f"/resolve/{COMMIT}/")[2]
        tags = {k: hashlib.sha1(data).hexdigest() for k, data in FILES.items()}
        if hub.down or name in hub.broken:
            self.send_error(403)
            return
        if name:
            body = FILES[name]
            hub.sent += [name] * (self.command == "GET")
        elif "/tree/" in path:
            files = [{"path": k, "size": len(x), "oid": tags[k]} for k, x in FILES.items()]
            body = json.dumps([{"type": "file"} | file for file in files]).encode()
        else:
            files = [{"rfilename": k, "size": len(data)} for k, data in FILES.items()]
            body = json.dumps({"id": "assets", "sha": COMMIT, "siblings": files}).encode()
        self.send_response(200)
        self.send_header("Content-Length", len(body))
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", f'"{tags.get(name)}"')
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(stack):
    server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Hub))
    server.down, server.broken, server.sent = False, set(), []
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    stack.callback(server.shutdown)
    return server


def fetch(hub, processes=1):
    """What the last of them printed, if it failed."""
    variables = {k: v for k, v in os.environ.items() if not k.startswith("HF_")}
    variables |= {"HOME": os.getcwd(), "XDG_CACHE_HOME": os.getcwd(), "NO_PROXY": "127.0.0.1"}
    variables |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}"}
    options = {"env": variables, "stderr": subprocess.PIPE, "text": True}
    running = [subprocess.Popen([sys.executable, "-c", FETCH], **options) for _ in range(processes)]
    return "".join(x.communicate(timeout=100)[1] * bool(x.wait()) for x in running)


def on_disk():
    return {name: (FOLDER / name).read_bytes() for name in FILES if (FOLDER / name).exists()}


def test_it_is_downloaded_once_and_then_needs_no_network(hub):
    assert fetch(hub, 2) == "" and sorted(hub.sent) == sorted(FILES) and on_disk() == FILES
    hub.down = True
    assert fetch(hub) == ""


def test_a_partial_download_is_named_and_then_completed(hub):
    hub.broken = {"stable_hope_objects/milk.obj"}
    assert "such as " in fetch(hub) and "stable_hope_objects/milk.obj" not in on_disk()
    hub.broken = set()
    (FOLDER / "scenes").mkdir(exist_ok=True)
    (FOLDER / "scenes/kitchen.xml").write_bytes(b"<sce")
    assert fetch(hub) == "" and on_disk() == FILES


def test_the_packages_own_download_is_checked_where_that_is_possible(hub):
    (FOLDER / "scenes").mkdir(parents=True)
    (FOLDER / "scenes/kitchen.xml").write_bytes(FILES["scenes/kitchen.xml"])
    hub.down = True
    assert fetch(hub) == ""
    hub.down = False
    assert fetch(hub) == "" and on_disk() == FILES
