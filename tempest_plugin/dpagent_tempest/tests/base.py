import json

from tempest import config, test
from tempest.common import utils
from tempest.lib.common.utils import test_utils

CONF = config.CONF
UNKNOWN = "00000000-0000-4000-8000-000000000000"


class Client:
    """Any route of the Networking API, with the status that each method must succeed with."""

    def __init__(self, manager):
        self._rest = manager.networks_client

    def _call(self, method, status, path, body=None):
        response, text = self._rest.request(
            method, f"v2.0{path}", body=None if body is None else json.dumps(body)
        )
        self._rest.expected_success(status, response.status)
        return json.loads(text) if text else None

    def get(self, path):
        return self._call("GET", 200, path)

    def post(self, path, body):
        return self._call("POST", 201, path, body)

    def put(self, path, body):
        return self._call("PUT", 200, path, body)

    def delete(self, path):
        return self._call("DELETE", 204, path)


class ApiTest(test.BaseTestCase):
    credentials = ("primary", "admin")
    extension = None

    @classmethod
    def skip_checks(cls):
        super().skip_checks()
        if not CONF.service_available.neutron or not utils.is_extension_enabled(cls.extension, "network"):
            raise cls.skipException(f"Neutron's {cls.extension} extension is not enabled")

    @classmethod
    def setup_credentials(cls):
        cls.set_network_resources()
        super().setup_credentials()

    @classmethod
    def setup_clients(cls):
        super().setup_clients()
        cls.admin, cls.member = Client(cls.os_admin), Client(cls.os_primary)

    def create(self, kind, **fields):
        collection = f"/{kind.replace('_', '-')}s"
        created = self.admin.post(collection, {kind: fields})[kind]
        self.addCleanup(
            test_utils.call_and_ignore_notfound_exc, self.admin.delete, f"{collection}/{created['id']}"
        )
        return created

    def ids(self, path):
        [items] = (value for key, value in self.admin.get(path).items() if not key.endswith("_links"))
        return [item["id"] for item in items]

    def agents_on(self, physnet):
        agents = self.admin.get("/agents")["agents"]
        return [agent for agent in agents if physnet in agent["configurations"].get("bridge_mappings", ())]
