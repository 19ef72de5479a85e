"""What each kind of PII finds, and what it leaves alone."""

import json
import re

import pytest

from enfold import Agent
from enfold.testing import FunctionModel
from enfold_middleware import PII
from support.agents import call, scripted

pytestmark = pytest.mark.anyio

FOUND = {
    "email": [
        "bob@example.com", "first.o'neil+tag@mail.example.co.uk", "josé@bücher.de", "1234@qq.com",
        "bob＠example.com", "ivan@example.xn--p1ai",
    ],
    "credit_card": [
        "4111111111111111", "4111 1111 1111 1111", "4111-1111-1111-1111", "4111.1111.1111.1111",
        "4222222222222", "378282246310005", "3782 822463 10005", "3056 930902 5904",
        "5555555555554444", "2223 0031 2200 3222", "6011111111111117", "3530111333300000",
        "6205 5000 0000 0000 004", "620550 0000000000004", "４１１１１１１１１１１１１１１１",
        "4111\u00a01111\u00a01111\u00a01111", "4111 - 1111 - 1111 - 1111", "3782 – 822463 – 10005",
    ],
    "phone_number": [
        "(415) 555-2671", "415-555-2671", "415.555.2671", "415 555 2671", "4155552671",
        "1-800-555-0199", "555-123-4567", "+1 (415) 555-2671", "+14155552671", "13800138000",
        "138 0013 8000", "138-0013-8000", "+86 138 0013 8000", "(+86) 13800138000",
        "008613800138000", "010-62345678", "(021) 6234 5678", "0755-86013388", "400-810-8888",
        "１３８００１３８０００", "+44 20 7946 0958", "+33 1 42 68 53 00", "+49 30 901820",
        "415 - 555 - 2671",
    ],
    "ip": ["192.168.1.1", "8.8.8.8", "2001:db8::1", "fe80::1", "::ffff:10.0.0.1",
           "2001:0db8:85a3:0000:0000:8a2e:0370:7334"],
    "mac_address": ["00:1A:2B:3C:4D:5E", "00-1a-2b-3c-4d-5e", "001a.2b3c.4d5e"],
    "url": ["https://example.com", "http://example.com/a_(b)?c=1#d", "www.example.org",
            "example.com/path", "HTTPS://EXAMPLE.COM/X", "http://[2001:db8::1]/"],
    "api_key": ["sk-proj-" + "a1B2" * 10, "sk-ant-api03-" + "x_Y9" * 10, "AKIA" + "A1B2" * 4,
                "ghp_" + "a1B2" * 9, "xoxb-" + "12-ab" * 4, "AIza" + "a1B2c" * 7,
                "eyJhbGciOiJub25lIn0.eyJzdWIiOiJ4In0.c2ln"],
    "ssn": ["536-22-8726", "536 22 8726", "536 - 22 - 8726", "５３６－２２－８７２６"],
    "iban": ["DE89370400440532013000", "DE89 3704 0044 0532 0130 00", "gb82 west 1234 5698 7654 32",
             "FR14-2004-1010-0505-0001-3M02-606", "NO9386011117947", "BE68 5390 0754 7034"],
    "cn_resident_id": ["11010519491231002X", "11010519491231002x", "110105 19491231 002X",
                       "440524-1880-0101-0014"],
}  # fmt: skip

HARMLESS = [
    "2024-01-15", "2024-01-15 10:30:45", "2024-01-15 2024-02-16", "12/25/2024", "20240115",
    "2024011501", "20240115123045", "2024年1月15日", "1700000000", "1700000000000",
    "order 4155552671", "Order number: 4155552671 shipped", "订单号：13800138000 1 件",
    "ORD-2024-001234", "112-1234567-1234567", "order 1234567890123456", "4111111111111112",
    "1234 5678 9012 3452", "0.4111111111111111", "3.1415926535", "$1,234,567.89",
    "1 2 3 4 5 6 7 8 9 10", "100 200 300 400", "1.2.3.4.5", "999.1.1.1", "items[1::2]",
    "Face::add", "@handle", "a@b", "main.py", "task-management-for-small-teams",
    "550e8400-e29b-41d4-a716-446655440000", "ISBN 978-0-306-40615-7",
    '{"product_id": 3125550147}', '{"productId": "3125550147"}', "ids=[3125550147, 3125550148]",
    "9fa3125550147c0", "PO3125550147", "git clone git@example.com:team/repo",
    "ssh -T git@github.com",
    "ssh://deploy@example.com:22/repo", "deploy@example.com:team/repo.git", "000-22-8726",
    "666-22-8726", "936-22-8726", "536-00-8726", "536-22-0000", "536228726", "1-536-22-8726",
    "DE88370400440532013000", "DE893704004405320130001", "110105194912310021", "110105194913310021",
]  # fmt: skip

SETTINGS = ["{}", "Use {}.", "请用{}谢谢", "（{}）。", "({}), or", '"{}"', "a\n{}\nb"]


async def seen(text, *middleware):
    agent = Agent(FunctionModel(lambda request: request.messages[-1].text), middleware=middleware)
    return (await agent.run(text)).output


@pytest.mark.parametrize("kind", FOUND)
async def test_a_value_is_found_whole_whatever_it_touches(kind):
    guard, mark = PII(kind), f"[REDACTED_{kind.upper()}]"
    for value in FOUND[kind]:
        for setting in SETTINGS:
            assert await seen(setting.format(value), guard) == setting.format(mark), value


@pytest.mark.parametrize("kind", FOUND)
async def test_json_stays_json_when_a_value_follows_an_escape(kind):
    for before in ("\n", "\t", "中", "丁"):
        text = await seen(json.dumps({"a": before + FOUND[kind][0]}), PII(kind))
        assert json.loads(text) == {"a": f"{before}[REDACTED_{kind.upper()}]"}


async def test_order_numbers_dates_and_code_are_left_alone():
    guards = [PII(kind) for kind in FOUND]
    assert [await seen(text, *guards) for text in HARMLESS] == HARMLESS


@pytest.mark.parametrize(
    ("kind", "text", "expected"),
    [
        ("credit_card", "qty 1000 4111 1111 1111 1111 12/26", "qty 1000 # 12/26"),
        ("credit_card", "5555 5555 5555 4444 123", "# 123"),
        ("credit_card", "4111 1111 1111 1111 5555 5555 5555 4444", "# #"),
        ("credit_card", "card4111111111111111", "card#"),
        ("phone_number", "415 555 2671 415 555 2672 13800138000", "# # #"),
        ("phone_number", "room 12 415-555-2671x12", "room 12 #x12"),
        ("phone_number", "13800138000/13900139000", "#/#"),
        (
            "phone_number",
            "call4155552671now tel13800138000 TEL415-555-2671or",
            "call#now tel# TEL#or",
        ),
        (
            "phone_number",
            '{"caller_id": 4155552671, "paid": "4155552671"}',
            '{"caller_id": "#", "paid": "#"}',
        ),
        ("ssn", 'SSN: 536228726, "ssn": "536228726"', 'SSN: #, "ssn": "#"'),
        ("iban", "to BE68 5390 0754 7034 from NO9386011117947 now", "to # from # now"),
        ("email", "bob@example.com:hunter2 digit@example.com/x git@example.com", "#:hunter2 #/x #"),
        ("email", "a@example.com,b@example.com;c@example.com", "#,#;#"),
        ("ip", "10.0.0.1:8080 10.0.0.0/8", "#:8080 #/8"),
    ],
)
async def test_neighbours_do_not_hide_a_value(kind, text, expected):
    assert await seen(text, PII(kind)) == expected.replace("#", f"[REDACTED_{kind.upper()}]")


async def test_the_key_of_an_argument_is_its_label():
    args = {"product_id": 3125550147, "ids": [3125550147], "to": 3125550147, "ssn": "536228726"}
    guards = [PII(kind, apply_to_output=True) for kind in ("phone_number", "ssn")]
    result = await scripted(call("save", **args), "ok", middleware=guards).run("hi")
    changed = {"to": "[REDACTED_PHONE_NUMBER]", "ssn": "[REDACTED_SSN]"}
    assert result.messages[1].tool_calls[0].args == args | changed


async def test_regions_choose_the_national_forms():
    assert await seen("020 7946 0958", PII("phone_number", regions=["US"])) == "020 7946 0958"
    for number, region in (("020 7946 0958", "GB"), ("01 42 68 53 00", "fr")):
        assert await seen(number, PII("phone_number", regions=region)) == "[REDACTED_PHONE_NUMBER]"


@pytest.mark.parametrize(
    "detector",
    [
        r"EMP-\d+",
        re.compile(r"emp-\d+", re.IGNORECASE),
        lambda text: re.finditer(r"EMP-\d+", text),
        lambda text: [(5, 9), (3, 7)],
        lambda text: [{"start": 3, "end": 9, "value": "EMP-12"}],
    ],
)
async def test_custom_detectors(detector):
    assert await seen("id EMP-12!", PII("staff id", detector=detector)) == "id [REDACTED_STAFF_ID]!"


def test_an_async_detector_is_refused():
    async def find(text):
        return []

    with pytest.raises(TypeError, match="cannot be async"):
        PII("name", detector=find)


async def test_a_detector_that_returns_values_is_refused_without_quoting_them():
    with pytest.raises(TypeError, match=r"\(start, end\)") as caught:
        await seen("EMP-12", PII("staff", detector=lambda text: [text]))
    assert "EMP" not in str(caught.value)


@pytest.mark.parametrize(
    ("kind", "value", "masked"),
    [
        ("email", "bob@example.com", "b***@***.com"),
        ("credit_card", "4111-1111-1111-1111", "****-****-****-1111"),
        ("phone_number", "138 0013 8000", "*** **** 8000"),
        ("ip", "192.168.1.7", "*.*.*.7"),
        ("mac_address", "00:1A:2B:3C:4D:5E", "*:*:*:*:*:5E"),
        ("url", "https://example.com/a", "[MASKED_URL]"),
    ],
)
async def test_masks(kind, value, masked):
    assert await seen(value, PII(kind, strategy="mask")) == masked


async def test_a_short_value_is_masked_in_full():
    assert await seen("pin 1234", PII("pin", strategy="mask", detector=r"\d{4}")) == "pin ****"


async def test_a_hash_depends_on_the_key_and_the_value():
    def hashed(value="a@example.com", **options):
        return seen(value, PII("email", strategy="hash", **options))

    assert re.fullmatch("<email_hash:[0-9a-f]{16}>", first := await hashed(key="k"))
    assert await hashed(key=b"k") == first
    others = [hashed(key="l"), hashed("b@example.com", key="k"), hashed(), hashed()]
    assert len({first, *[await other for other in others]}) == 5


@pytest.mark.parametrize(
    ("kind", "options", "advice"),
    [
        ("emial", {}, "needs a detector.*ssn, iban, cn_resident_id"),
        ("email", {"strategy": "hide"}, "strategy is 'hide'. Give one of"),
        ("email", {"key": "k"}, "key is for"),
        ("email", {"strategy": "hash", "key": ""}, "not be empty"),
        ("email", {"vault": dict}, "vault is for"),
        ("email", {"apply_to_input": False, "apply_to_tool_results": False}, "check nothing"),
        ("phone_number", {"regions": ["UK"]}, "not a region"),
    ],
)
def test_bad_options(kind, options, advice):
    with pytest.raises(ValueError, match=advice):
        PII(kind, **options)
