"""Models that have the same id share entries only if they are set up alike."""

import pytest
from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI

from enfold import Agent, AssistantMessage, Middleware
from enfold.models import LangChainModel, LocalModel, Model
from enfold_middleware import Cache

pytestmark = pytest.mark.anyio


async def misses(path, *models):
    sent = []

    class Offline(Middleware):
        async def wrap_model_attempt(self, request, handler):
            sent.append(request)
            return AssistantMessage("Hello.")

    for model in models:
        await Agent(model, middleware=[Cache(path), Offline()]).run("Hi")
    return len(sent)


@pytest.mark.parametrize("kind", [ChatOpenAI, ChatAnthropic])
@pytest.mark.parametrize(
    "change", [{"temperature": 0.3}, {"max_tokens": 5}, {"base_url": "http://127.0.0.1:1"}]
)
async def test_a_langchain_model_s_own_settings_are_in_the_key(tmp_path, kind, change):
    def model(key="a", **options):
        return LangChainModel(kind(model="m", api_key=key, **options))

    assert await misses(tmp_path / "db", model(), model("b")) == 1
    assert await misses(tmp_path / "db", model(**change), model(**change)) == 1


async def test_arguments_that_are_bound_to_a_langchain_model_are_in_the_key(tmp_path):
    chat = ChatOpenAI(model="m", api_key="a")
    assert await misses(tmp_path / "db", *(LangChainModel(chat.bind(seed=n)) for n in (1, 2))) == 2


async def test_local_models_are_known_by_their_paths(tmp_path):
    models = [LocalModel(tmp_path / folder / "model.gguf") for folder in "aba"]
    assert await misses(tmp_path / "db", *models) == 2


class One(Model):
    pass


class Another(Model):
    pass


async def test_models_without_a_name_are_known_by_their_classes(tmp_path):
    assert await misses(tmp_path / "db", One(), Another(), One()) == 2
