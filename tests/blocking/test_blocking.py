import inspect
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar

import anyio
import pytest

from enfold import (
    Actors,
    Agent,
    BlockingAgent,
    Middleware,
    Run,
    ServerError,
    TextDelta,
    before_agent,
    middleware_scope,
)
from enfold.stores import SQLiteStore
from enfold.testing import FunctionModel, SimulatedProvider
from enfold.threads import Threads
from enfold_middleware import RateLimit, RedisBackend
from support.agents import call, scripted, texts
from support.redis import running_redis

shout = FunctionModel(lambda request: request.messages[-1].text.upper())


@pytest.fixture(params=["asyncio", "trio"])
def backend(request):
    return request.param


@pytest.fixture
def blocking(backend):
    """Makes handles. Afterwards they are closed, and no loop may be left."""
    made = []

    def make(agent):
        made.append(BlockingAgent(agent, backend=backend))
        return made[-1]

    yield make
    for handle in made:
        handle.close(0)
    assert "enfold loop" not in [thread.name for thread in threading.enumerate()]


class Opens(Middleware):
    def __init__(self):
        self.log = []

    async def lifespan(self):
        self.log.append("open")
        try:
            yield
        finally:
            self.log.append("close")


class Stalls(FunctionModel):
    """Streams a word, and the next when `go` is set."""

    def __init__(self):
        super().__init__(self._answer)
        self.started, self.go, self.ended = threading.Event(), threading.Event(), threading.Event()

    async def _answer(self, request):
        try:
            yield "One"
            self.started.set()
            while not self.go.is_set():
                await anyio.sleep(0.005)
            yield " two"
        finally:
            self.ended.set()


@contextmanager
def ctrl_c_after(event):
    main = threading.get_ident()

    def press():
        if event.wait(30):
            time.sleep(0.05)
            signal.pthread_kill(main, signal.SIGINT)

    # A test run in the background starts with this signal ignored.
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with ThreadPoolExecutor(1) as pool, pytest.raises(KeyboardInterrupt):
            pool.submit(press)
            yield
    finally:
        signal.signal(signal.SIGINT, earlier)


def test_many_threads_share_one_opening_and_keep_their_variables(blocking):
    user, opens, together = ContextVar("user"), Opens(), threading.Barrier(8)

    def whoami() -> str:
        together.wait(30)
        return user.get()

    def answer(request):
        return last.text if (last := request.messages[-1]).role == "tool" else call("whoami")

    handle = blocking(Agent(FunctionModel(answer), tools=[whoami], middleware=[opens]))
    assert opens.log == []

    def work(name):
        user.set(name)
        return handle.run("Who?", thread_id=name).output

    with ThreadPoolExecutor(8) as pool:
        assert [*pool.map(work, "abcdefgh")] == [*"abcdefgh"]
    assert [one.id for one in handle.threads.list()] == [*"abcdefgh"]
    handle.close()
    assert opens.log == ["open", "close"]


def test_a_pause_is_resumed_after_a_restart(blocking, tmp_path):
    async def confirm(run: Run) -> str:
        run.update(answer=run.interrupt("Sure?"))
        return "ok"

    def start(*script):
        return blocking(scripted(*script, tools=[confirm], store=SQLiteStore(tmp_path / "db")))

    with start(call("confirm")) as handle:
        first = handle.run("Go", thread_id="t").interrupts[0]
    with start(call("confirm", "2"), "All done.") as handle:
        second = handle.resume("t", {first.id: "yes"}, by="ada").interrupts[0]
        with handle.stream_resume("t", {second.id: "really"}) as events:
            assert [one.text for one in events if type(one) is TextDelta] == ["All", " done."]
        assert events.result.output == handle.history("t")[-1].text == "All done."
        assert handle.state("t")["answer"] == "really"


def test_errors_reach_their_caller_and_no_other(blocking):
    handle = blocking(scripted(ServerError("Down"), ServerError("Down"), SystemExit(3), "Up."))
    with pytest.raises(ServerError):
        handle.run("Hi")
    with pytest.raises(ServerError), handle.stream("Hi") as events:
        list(events)
    with pytest.raises(ValueError, match="no message"), handle.stream([]):
        pass
    with pytest.raises(SystemExit):
        handle.run("Hi")
    assert handle.run("Hi").output == "Up."


@pytest.mark.parametrize("with_actors", [False, True])
def test_leaving_a_stream_cancels_its_run(blocking, with_actors):
    model = Stalls()
    handle = blocking(Actors(Agent(model)))

    def response():  # as a WSGI server gets it, and closes it when its client leaves
        with handle.actors.stream("t", "Hi") if with_actors else handle.stream("Hi") as events:
            yield from events

    body = response()
    assert next(body) == TextDelta("One")
    body.close()
    assert model.ended.wait(30 if with_actors else 0)


def test_actors_take_mail_and_finish_it_before_they_close(blocking, tmp_path):
    agent = Agent(shout, store=SQLiteStore(tmp_path / "db"))
    with blocking(Actors(agent)) as handle:
        receipt = handle.actors.tell("t", "one")
        assert handle.actors.result(receipt.id).output == "ONE"
        assert handle.actors.ask("t", "two").output == "TWO"
        with handle.actors.stream("t", "three") as events:
            assert TextDelta("THREE") in list(events) and events.cursor and events.turn
        handle.actors.tell("t", "four")
    assert texts(blocking(agent).history("t"))[1::2] == ["ONE", "TWO", "THREE", "FOUR"]


def test_the_scope_of_the_first_caller_is_not_everyones(blocking):
    @before_agent
    def mark(state, run):
        return {"marked": True}

    handle = blocking(Actors(Agent(shout)))
    with middleware_scope(mark):
        assert handle.actors.ask("a", "Hi").state["marked"]
    assert "marked" not in handle.actors.ask("b", "Hi").state


def test_threads_and_actors_have_all_their_methods():
    handle = BlockingAgent(Actors(Agent(shout)))
    for view, original in (handle.threads, Threads), (handle.actors, Actors):
        names = [name for name, _ in inspect.getmembers(original, inspect.isfunction)]
        assert not [name for name in names if name[0] != "_" and not hasattr(view, name)]


def test_four_threads_share_one_redis_limit(blocking):
    with running_redis() as redis, SimulatedProvider(latency=0.02) as provider:
        shared = RedisBackend(redis.url, name="four", on_outage="error", timeout=30)
        limit = RateLimit(max_concurrent=2, requests_per_minute=60_000, backend=shared)
        agent = Agent(provider.model(), middleware=[limit])
        with blocking(agent) as handle, ThreadPoolExecutor(4) as pool:
            prompts = [*map(str, range(20))]
            assert [one.output for one in pool.map(handle.run, prompts)] == prompts
        assert provider.stats().peak_in_flight <= 2


@pytest.mark.parametrize("streams", [False, True])
def test_ctrl_c_cancels_the_run_and_leaves_its_thread_free(blocking, streams):
    model = Stalls()
    handle = blocking(Agent(model))
    with ctrl_c_after(model.started):
        if streams:
            with handle.stream("Hi", thread_id="t") as events:
                list(events)
        else:
            handle.run("Hi", thread_id="t")
    assert model.ended.is_set() and not handle.threads.list()[0].leased
    model.go.set()
    assert handle.resume("t").output == "One two"


def test_ctrl_c_does_not_wait_for_mail(blocking):
    model, opens = Stalls(), Opens()
    actors = Actors(Agent(model, middleware=[opens]), shutdown_timeout=None)
    with ctrl_c_after(model.started), blocking(actors) as handle:
        handle.actors.tell("t", "Hi")
        handle.actors.drain()
    assert model.ended.is_set() and opens.log == ["open", "close"]


def test_ctrl_c_ends_a_slow_opening_or_closing(blocking):
    class Hangs(Middleware):
        async def lifespan(self):
            opening.set()
            yield await anyio.sleep_forever()

    opening, model = threading.Event(), Stalls()
    with ctrl_c_after(opening):
        blocking(Agent(shout, middleware=[Hangs()])).run("Hi")
    handle = blocking(Actors(Agent(model), shutdown_timeout=None))
    handle.actors.tell("t", "Hi")
    with ctrl_c_after(model.started):
        handle.close()
    assert model.ended.is_set()


def test_closing_lets_a_stream_finish_and_refuses_new_calls(blocking):
    model = Stalls()
    handle = blocking(Agent(model))
    with ThreadPoolExecutor(1) as pool, handle.stream("Hi") as events:
        closing = pool.submit(handle.close)
        with pytest.raises(RuntimeError, match="is closed"):
            for _ in range(3000):
                handle.call(anyio.sleep, 0.01)
        model.go.set()
        assert TextDelta(" two") in list(events)
    closing.result()
    with handle:
        assert handle.run("Again").output == "One two"


def test_closing_cancels_what_outlasts_the_timeout(blocking):
    model = Stalls()
    handle = blocking(Agent(model))
    with ThreadPoolExecutor(1) as pool, handle.stream("Hi") as events:
        running = pool.submit(handle.run, "Hi")
        assert model.started.wait(30)
        handle.close(0.05)
        for wait in running.result, lambda: list(events):
            with pytest.raises(RuntimeError, match="is closed"):
                wait()


def test_no_caller_hangs_when_it_meets_the_close(blocking):
    def work(handle):
        with pytest.raises(RuntimeError, match="is closed"):
            for _ in range(100_000):
                handle.run("Hi")

    with ThreadPoolExecutor(4) as pool:
        for round in range(10):
            handle = blocking(Agent(shout))
            workers = [pool.submit(work, handle) for _ in range(4)]
            time.sleep(round / 1000)
            handle.close(0)
            for worker in workers:
                worker.result(30)


def test_a_failed_opening_or_lifespan_is_tried_again(blocking, caplog):
    plan, crash = ["refuse", "crash", "work"], threading.Event()

    class Flaky(Middleware):
        async def lifespan(self):
            if (step := plan.pop(0)) == "refuse":
                raise OSError("No route")
            async with anyio.create_task_group() as group:
                if step == "crash":
                    group.start_soon(self._crash)
                yield

        async def _crash(self):
            await anyio.to_thread.run_sync(crash.wait, 30)
            raise OSError("Lost")

    async def crash_and_wait():
        crash.set()
        await anyio.sleep_forever()

    handle = blocking(Agent(shout, middleware=[Flaky()]))
    with pytest.raises(OSError, match="No route"):
        handle.run("Hi")
    with pytest.raises(RuntimeError, match="cancelled"):
        handle.call(crash_and_wait)
    assert handle.run("Hi").output == "HI"
    assert "Lost" in caplog.text


def test_a_plain_tool_may_call_its_handle_but_not_close_it(blocking):
    def nested() -> str:
        with pytest.raises(RuntimeError, match="wait for itself"):
            handle.close()
        return handle.call(Agent(shout).run, "inner").output

    handle = blocking(scripted(call("nested"), "Done.", tools=[nested]))
    assert handle.run("Go").messages[2].text == "INNER"


@pytest.mark.anyio
async def test_async_code_is_told_to_await():
    with pytest.raises(RuntimeError, match="Await the agent"):
        BlockingAgent(Agent(shout)).run("Hi")


FORKING = """
import os, signal, sys, warnings
from enfold import Actors, Agent, BlockingAgent, Middleware
from enfold.stores import SQLiteStore
from enfold.testing import FunctionModel

warnings.simplefilter("ignore", DeprecationWarning)  # of a fork beside a thread

class Says(Middleware):
    async def lifespan(self):
        yield
        print("closed", flush=True)

agent = Agent(FunctionModel(lambda r: "ok"), middleware=[Says()], store=SQLiteStore(sys.argv[2]))
handle = BlockingAgent(Actors(agent), backend=sys.argv[1])

def work():
    print(len(handle.actors.ask("t", "Hi").messages), flush=True)

def in_child():
    if not (pid := os.fork()):
        signal.alarm(60)
        try:
            work()
        except RuntimeError as error:
            print(str(error).partition(",")[0], flush=True)
        sys.exit()
    assert os.waitpid(pid, 0)[1] == 0

in_child()
work()
in_child()
work()
handle.close()
in_child()
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system does not fork")
def test_each_forked_worker_opens_its_own_and_closes_it_at_exit(backend, tmp_path):
    command = [sys.executable, "-c", FORKING, backend, tmp_path / "db"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100)
    refusal = "This process was forked while its BlockingAgent was open"
    assert done.stdout.splitlines() == ["2", "closed", "4", refusal, "6", "closed", "8", "closed"]
    assert (done.returncode, done.stderr) == (0, "")


EXITING = """
import sys, threading, anyio
from enfold import Actors, Agent, BlockingAgent
from enfold.stores import SQLiteStore
from enfold.testing import FunctionModel

async def stall(request):
    started.set()
    await anyio.sleep_forever()

started = threading.Event()
agent = Agent(FunctionModel(stall), store=SQLiteStore(sys.argv[2]))
handle = BlockingAgent(Actors(agent, shutdown_timeout=None), backend=sys.argv[1])
print(handle.actors.tell("t", "hi").id)
started.wait()
"""


@pytest.mark.slow
def test_mail_that_an_exit_cuts_off_is_finished_by_the_next_process(blocking, backend, tmp_path):
    command = [sys.executable, "-c", EXITING, backend, tmp_path / "db"]
    id = subprocess.check_output(command, text=True, timeout=60).strip()
    handle = blocking(Actors(Agent(shout, store=SQLiteStore(tmp_path / "db"))))
    assert handle.actors.result(id).output == "HI"
