import os
import re

import pytest

from support.http_server import Server
from support.wire import APIS


@pytest.fixture(autouse=True)
def no_real_accounts(monkeypatch, tmp_path):
    for name in list(os.environ):
        if re.search(r"^(ANTHROPIC|AWS|AZURE|OPENAI)_|_(API_KEY|BASE_URL|PROXY)$", name.upper()):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, str(tmp_path / name))


@pytest.fixture
def server():
    with Server() as server:
        yield server


@pytest.fixture(params=APIS)
def api(request):
    return request.param
