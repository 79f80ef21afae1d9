"""`dpagent schema` agrees with `dpagent check`."""

import copy
import json
import re
import subprocess
import sys

import jsonschema
import pytest
import yaml

from dpagent.cli.schema import schema
from dpagent.extensions import registry
from dpagent.model.format import keys
from dpagent.model.format.canonical import canonical
from dpagent.model.format.problems import ModelError
from dpagent.model.format.survey import survey
from tests.unit.models import ROOT, edited

EXAMPLES = [*sorted((ROOT / "examples").glob("*.yaml")), ROOT / "dpagent/cli/two-racks.yaml"]
EVERY_KEY = (ROOT / "tests/unit/every-key.yaml").read_text()


class TextLoader(yaml.SafeLoader):
    """As if every value were quoted."""

    yaml_implicit_resolvers = {"<": yaml.SafeLoader.yaml_implicit_resolvers["<"]}  # noqa: RUF012


@pytest.fixture(scope="module")
def validator():
    return jsonschema.Draft7Validator(schema())


def checked(text):
    return registry.model_parser(under_neutron=False)([("m", text.encode())]).model


def refusal(data):
    try:
        checked(json.dumps(data))
    except ModelError as error:
        return str(error)
    return ""


def places(data, shape, path=()):
    """The path to each key that the schema declares, with its declaration and the mapping's."""
    if isinstance(data, list):
        for index, item in enumerate(data):
            yield from places(item, shape.get("items", {}), (*path, index))
    elif isinstance(data, dict):
        for key, value in data.items():
            if declared := shape.get("properties", {}).get(key):
                yield (*path, key), declared, shape
            yield from places(value, declared or shape["additionalProperties"], (*path, key))


def declarations(shape, path=()):
    for key, declared in shape.get("properties", {}).items():
        yield (*path, key), declared
        yield from declarations(declared, (*path, key))
    if isinstance(shape.get("additionalProperties"), dict):
        yield from declarations(shape["additionalProperties"], path)


def test_the_command_prints_a_valid_schema_and_nothing_else(validator):
    result = subprocess.run([sys.executable, "-m", "dpagent", "schema"], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    printed = json.loads(result.stdout)
    jsonschema.validators.validator_for(printed, default=None).check_schema(printed)
    assert printed == validator.schema


@pytest.mark.parametrize("path", [*EXAMPLES, ROOT / "tests/unit/every-key.yaml"], ids=lambda path: path.name)
def test_examples_are_accepted_as_written_as_text_and_in_canonical_form(validator, path):
    text = path.read_text()
    for data in (yaml.safe_load(text), yaml.load(text, TextLoader), canonical(checked(text))):
        validator.validate(json.loads(json.dumps(data)))


def test_the_sections_that_the_docs_show_are_accepted(validator):
    pages = "\n".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    blocks = re.findall(r"```yaml\n((?:extensions|routers|security_groups):\n.*?)```", pages, re.S)
    shown = set()
    for data in map(yaml.safe_load, blocks):
        data.get("extensions", {}).pop("blocklist", None)
        validator.validate(data)
        shown |= data.get("extensions", {}).keys()
    assert shown >= {"qos", "mirror", "fwaas", "sfc", "bgpvpn", "port_forwarding"}


def test_both_refuse_each_key_misspelt_and_agree_on_which_are_required(validator):
    whole = yaml.safe_load(EVERY_KEY)
    seen = {}
    for path, declared, shape in places(whole, validator.schema):
        seen.setdefault(id(declared), (path, shape))
    core = [each for path, each in declarations(validator.schema) if path[0] != "extensions"]
    assert [each["description"] for each in core if id(each) not in seen] == []

    for (*parents, key), shape in seen.values():
        data = holder = copy.deepcopy(whole)
        for parent in parents:
            holder = holder[parent]
        value = holder.pop(key)
        # Only the part that holds it, for speed.
        part = jsonschema.Draft7Validator(shape)
        if key in shape.get("required", ()):
            assert f"{key} is missing" in refusal(data)
            assert f"'{key}' is a required property" in [error.message for error in part.iter_errors(holder)]
        else:
            part.validate(holder)
        holder[f"{key}x"] = value
        assert any(f"'{key}x' was unexpected" in error.message for error in validator.iter_errors(data))
        # A host may lack an extension that others have, so that is only a warning.
        assert parents == ["extensions"] or f"unknown key '{key}x'" in refusal(data)


@pytest.mark.parametrize(
    ("old", "new", "is_valid"),
    [
        ("network_type: vlan", "network_type: VLAN", True),
        ("id: 100", "id: '0x64'", True),
        ("[198.51.100.11]", "198.51.100.11", True),
        ("security_groups: [web]", "security_groups: null", True),
        ("admin_state_up: false", "admin_state_up: 'Off'", True),
        ("52:54:00:12:34:56", "5254.0012.3456", True),
        ("host: h1", "host: no", True),
        ("protocol: tcp", "protocol: 6", True),
        ("      - {direction", "      {direction", True),
        ("network_type: vlan", "network_type: vlna", False),
        ("id: 100", "id: many", False),
        ("min: 22", "min: 70000", False),
        ("[198.51.100.11]", "[198.51.100]", False),
        ("100.0/24", "100.0", False),
        ("admin_state_up: false", "admin_state_up: maybe", False),
        ("52:54:00:12:34:56", "web", False),
        ("protocol: tcp", "protocol: tpc", False),
        ("  a:", "  a b:", False),
        ("version: 1", "version: 2", False),
    ],
)
def test_both_judge_a_value_alike(validator, old, new, is_valid):
    text = edited(old, new)
    assert validator.is_valid(yaml.safe_load(text)) == is_valid
    if is_valid:
        checked(text)
    else:
        with pytest.raises(ModelError):
            checked(text)


def test_every_key_has_a_description_and_no_description_is_left_over(validator):
    assert all(declared["description"].endswith(".") for _, declared in declarations(validator.schema))
    assert validator.schema["properties"].keys() == keys.MODEL.keys()
    for name in (
        "bgpvpn",
        "conntrack_helper",
        "fip_qos",
        "fwaas",
        "log",
        "mirror",
        "port_forwarding",
        "qos",
        "sfc",
    ):
        section = validator.schema["properties"]["extensions"]["properties"][name]
        used = {declared["description"] for _, declared in declarations(section)}
        assert used == set(registry.load(name).descriptions.values())


class TestSomeoneElsesReader:
    def accepts(self, reader, *sections):
        validator = jsonschema.Draft7Validator(survey(registry.guarded(reader), {}))
        return [validator.is_valid(section) for section in sections]

    def test_keys_that_depend_on_a_keyword_are_all_found(self):
        def reader(section):
            kind = section.need("kind", section.one_of("a", "b", "c"))
            section.need(f"{kind}_size", section.number(1, 9))

        sections = {"kind": "c", "c_size": 9}, {"kind": "a", "a_size": 10}, {"kind": "a", "size": 1}, {}
        assert self.accepts(reader, *sections) == [True, False, False, False]

    def test_one_that_calls_itself_ends(self):
        def reader(section):
            return section.get("name", str), [reader(each) for each in section.children("below")]

        deep = {"name": "x"}
        for _ in range(12):
            deep = {"below": [deep]}
        assert self.accepts(reader, deep, {"below": [{"nmae": "x"}]}) == [True, False]

    def test_one_that_stumbles_refuses_no_key_that_it_never_got_to(self):
        def reader(section):
            section.need("table", lambda text: None).upper()
            section.get("later", str)

        assert self.accepts(reader, {"table": "x", "later": "y"}, {"later": "y"}) == [True, False]
