"""The aggregates of Nova's API, as far as Neutron's segments plugin uses them. As Nova does, it copies each
aggregate's hosts to Placement."""

import contextlib
import itertools
import json
import threading
import uuid
from http.server import BaseHTTPRequestHandler, HTTPServer

from dpagent.lab.cloud import ADDRESS
from dpagent.lab.plugin_cloud import NOVA_PORT


class NovaStub:
    def __init__(self, cloud):
        self.aggregates = {}
        self._cloud = cloud
        self._numbers = itertools.count(1)

    def hosts(self):
        return [sorted(aggregate["hosts"]) for aggregate in list(self.aggregates.values())]

    def answer(self, method, path, body):
        match method, path.split("/")[2:], body:
            case "GET", ["os-aggregates"], _:
                return {"aggregates": list(self.aggregates.values())}
            case "POST", ["os-aggregates"], {"aggregate": fields}:
                number = str(next(self._numbers))
                self.aggregates[number] = fields | {"id": number, "uuid": str(uuid.uuid4()), "hosts": []}
            case "POST", ["os-aggregates", number, "action"], {"add_host": {"host": host}}:
                self._set_member(self.aggregates[number], host, True)
            case "POST", ["os-aggregates", number, "action"], {"remove_host": {"host": host}}:
                self._set_member(self.aggregates[number], host, False)
            case "DELETE", ["os-aggregates", number], _:
                return {"aggregate": self.aggregates.pop(number)}
            case "GET", ["os-aggregates", number], _:
                pass
        return {"aggregate": self.aggregates[number]}

    def _set_member(self, aggregate, host, is_member):
        [provider] = self._cloud.placement("GET", f"/resource_providers?name={host}").body[
            "resource_providers"
        ]
        path = f"/resource_providers/{provider['uuid']}/aggregates"
        for _ in range(10):
            body = self._cloud.placement("GET", path).body
            body["aggregates"] = (
                list(set(body["aggregates"]) - {aggregate["uuid"]}) + [aggregate["uuid"]] * is_member
            )
            if self._cloud.placement("PUT", path, body).status == 200:
                break
        aggregate["hosts"] = list(set(aggregate["hosts"]) - {host}) + [host] * is_member


@contextlib.contextmanager
def running_nova(cloud):
    nova = NovaStub(cloud)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
            reply = json.dumps(nova.answer(self.command, self.path, body)).encode()
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(reply)

        do_POST = do_DELETE = do_GET

    with cloud.entered():
        server = HTTPServer((ADDRESS, NOVA_PORT), Handler)
    with server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield nova
        finally:
            server.shutdown()
