"""Open a WebSocket whose key or token goes only to the server that it was meant for."""

from websockets.asyncio import client
from websockets.datastructures import Headers
from websockets.uri import parse_uri


class Connect(client.connect):
    def process_redirect(self, exc: Exception) -> Exception | str:
        """websockets 15 sends every header on to wherever it is redirected."""
        before, target = parse_uri(self.uri), super().process_redirect(exc)
        if isinstance(target, str):
            after = parse_uri(target)
            if (after.secure, after.host, after.port) != (before.secure, before.host, before.port):
                headers = Headers(self.additional_headers or ()).raw_items()
                self.additional_headers = [x for x in headers if x[0].lower() != "authorization"]
        return target
