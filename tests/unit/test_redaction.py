import pytest

from dpagent.agent.config.ini import Setting
from dpagent.agent.support.redaction import Redactor, shown_value


@pytest.mark.parametrize(
    ("section", "name", "value", "secrets"),
    [
        (
            "DEFAULT",
            "transport_url",
            "rabbit://a:one1@192.0.2.1:5672,b:two%402@192.0.2.2/",
            ["one1", "two@2"],
        ),
        ("DEFAULT", "transport_url", "rabbit://a:p@ss,w/rd@192.0.2.1/?token=hush", ["p@ss,w/rd"]),
        ("DEFAULT", "ha_vrrp_auth_password", "cost$$ly", ["cost$ly"]),
        ("DEFAULT", "metadata_proxy_shared_secret", "with://slashes", ["with://slashes"]),
        ("nova", "password", "123456", ["123456"]),
        ("cache", "redis_password", "hush", ["hush"]),
    ],
)
def test_a_settings_secret_is_hidden_there_and_wherever_it_turns_up(section, name, value, secrets):
    setting = Setting(section, name, value, "file:1")
    redactor = Redactor([setting])
    shown = str(redactor.data([shown_value(setting), {"log": f"it was {' or '.join(secrets)}."}]))
    assert [each for each in (*secrets, "hush") if each in shown] == []
    assert "it was <hidden>" in shown


def test_what_only_looks_like_a_secret_is_hidden_too():
    text = 'options: {key=flow, psk="two words", remote_ip=flow} api_key = hush'
    assert Redactor([]).text(text) == "options: {key=flow, psk=<hidden>, remote_ip=flow} api_key = <hidden>"
