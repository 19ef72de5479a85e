"""What the default sandbox keeps from a command."""

import socket

import pytest

from enfold_middleware import Shell, ShellError
from support.agents import texts
from support.shell import needs_bubblewrap, run_all

pytestmark = [pytest.mark.anyio, needs_bubblewrap]


@pytest.mark.parametrize("network", [False, True])
async def test_there_is_no_network_unless_asked_for(network):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        port = listener.getsockname()[1]
        shell = Shell(network=True) if network else Shell()
        (result,) = await run_all(shell, f"echo hi > /dev/tcp/127.0.0.1/{port}")
        assert result.is_error is not network
        if network:
            listener.accept()[0].close()
        else:
            with pytest.raises(BlockingIOError):
                listener.accept()


async def test_only_the_workspace_can_be_written_and_only_named_paths_read(tmp_path):
    work, shared, private = (tmp_path / name for name in ("work", "shared", "private"))
    for folder in (work, work / "frozen", shared, private):
        folder.mkdir()
        (folder / "file").write_text(folder.name)
    (work / "link").symlink_to(private)
    reads, *refused = await run_all(
        Shell(work, read_only_paths=[shared, work / "frozen"]),
        f"echo new > made; cat file {shared}/file frozen/file",
        f"cat {private}/file",
        "cat link/file",
        f"echo x > {private}/file",
        f"echo x > {shared}/file",
        "echo x > frozen/file",
    )
    assert reads.text == "worksharedfrozen"
    assert all(result.is_error for result in refused)
    assert (work / "made").read_text() == "new\n"
    assert all((f / "file").read_text() == f.name for f in (work / "frozen", shared, private))


async def test_a_command_has_no_capabilities_and_a_read_only_proc():
    got = await run_all(
        Shell(), "grep CapEff /proc/self/status", "grep -c '^proc /proc proc ro,' /proc/mounts"
    )
    assert texts(got) == ["CapEff:\t0000000000000000", "1"]


def test_without_bubblewrap_the_host_is_not_a_fallback(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ShellError, match=r'bubblewrap.*execution_policy="host"'):
        Shell()


@pytest.mark.parametrize("folder", ["/tmp", "/dev/shm"])
async def test_a_folder_in_memory_has_a_size_limit(folder):
    fill = f"head -c %d /dev/zero > {folder}/file"
    fits, too_much = await run_all(Shell(max_tmp_bytes=2**20), fill % 2**19, fill % 2**21)
    assert (fits.is_error, "No space left" in too_much.text) == (False, True)


async def test_by_default_all_that_can_be_written_in_memory_is_bounded(tmp_path):
    sizes = "for m in $(df -t tmpfs --output=target | sed 1d); do [ -d $m -a -w $m ] && "
    sizes += f"[ $m != {tmp_path} ] && echo $m $(df -m --output=size $m | sed 1d); done | sort -u"
    listed, nested, devices = await run_all(
        Shell(tmp_path), sizes, "unshare --user true", "echo x > /dev/null"
    )
    assert listed.text == "/dev/shm 256\n/tmp 256"
    assert (nested.is_error, devices.is_error) == (True, False)
