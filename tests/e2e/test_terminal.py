"""The commands that a person types, and the examples."""

import json
import os
import pty
import re
import select
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import tokenizer
from support.checkpoints import save_reciter
from support.paths import ROOT, tool
from support.processes import PATIENCE, command_line, environment, free_port, run

GREEDY = {"temperature": 0, "max_tokens": 20, "ignore_eos": True}
FIGURES = re.compile(r"(\d+) prompt tokens.*; (\d+) generated")


@pytest.fixture(scope="module")
def model(tiny):
    return tiny("mistral", max_position_embeddings=1 << 20)


@pytest.fixture(scope="module")
def server(launch_shared, model):
    return launch_shared.serve(model)


def expected(server, *turns):
    messages = [{"role": role, "content": content} for role, content in turns]
    return server.generate(chat={"messages": messages}, **GREEDY)


def check_answer(result, answer):
    assert result.returncode == 0, result.stderr
    # Text mode has turned each of the model's carriage returns into a line feed.
    text = re.sub("\r\n?", "\n", answer.choices[0].text)
    assert result.stdout == text.removesuffix("\n") + "\n"
    (line,) = result.stderr.splitlines()
    assert FIGURES.match(line).groups() == (str(answer.usage.prompt_tokens), "20")


def test_run_here_and_as_a_client(server, model):
    answer = expected(server, ("system", "Be brief."), ("user", "Héllo"))
    for where in ({"model": model, "device": "cpu"}, {"server": server.address}):
        check_answer(run("run", system="Be brief.", prompt="Héllo", **where, **GREEDY), answer)


def test_piped_input_and_a_long_file(server, tmp_path):
    text = "A long line of thé report.\n" * 1000
    answer = expected(server, ("user", text + "\nSum up."))
    flags = {"server": server.address, "prompt": "Sum up.", **GREEDY}
    check_answer(run("run", stdin=text, **flags), answer)
    (tmp_path / "my report.txt").write_text(text, encoding="utf-8-sig")
    check_answer(run("run", prompt_file=tmp_path / "my report.txt", **flags), answer)


def test_flags_come_from_arguments_then_variables_then_a_file(server, tmp_path):
    (tmp_path / "flags").write_text(
        f"server = {server.address}\nmax-tokens = 3\nignore-eos = true\n"
    )

    def generated(**flags):
        return FIGURES.match(run("run", prompt="Hi", config=tmp_path / "flags", **flags).stderr)[2]

    assert generated() == "3"
    assert generated(env={"LONGLEAF_MAX_TOKENS": 4}) == "4"
    assert generated(env={"LONGLEAF_MAX_TOKENS": 4}, max_tokens=5) == "5"


def test_ctrl_c_stops_an_answer(server):
    line = command_line("run", server=server.address, prompt="Hi", ignore_eos=True)
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(line, env=environment(), **pipes) as process:
        process.stdout.read(10)
        process.send_signal(signal.SIGINT)
        _, errors = process.communicate(timeout=PATIENCE)
    assert process.returncode == 130
    assert errors.endswith(b"stopped\n")
    server.wait_idle()


def test_a_chat_in_a_terminal_remembers_and_survives_ctrl_c(server):
    ours, theirs = pty.openpty()

    def read_until(pattern):
        seen = ""
        while not (match := re.search(pattern, seen)):
            assert select.select([ours], [], [], PATIENCE)[0], seen
            seen += os.read(ours, 4096).decode(errors="replace")
        return match

    def turn(text):
        os.write(ours, f"{text}\n".encode())
        return int(read_until(FIGURES.pattern + r"[\s\S]*\n> ")[1])

    def start(**flags):
        line = command_line("run", server=server.address, **flags)
        process = subprocess.Popen(line, stdin=theirs, stdout=theirs, stderr=theirs, env=env)
        read_until("\n> ")
        return process

    env = environment({"NO_COLOR": 1})
    first = expected(server, ("user", "Hi"))
    second = expected(
        server, ("user", "Hi"), ("assistant", first.choices[0].text), ("user", "Why?")
    )
    chat = start(**GREEDY)
    assert turn("Hi") == first.usage.prompt_tokens
    assert turn("Why?") == second.usage.prompt_tokens
    os.write(ours, b"/clear\n")
    read_until("\n> ")
    assert turn("Hi") == first.usage.prompt_tokens
    os.write(ours, b"\x04")
    assert chat.wait(PATIENCE) == 0

    chat = start(ignore_eos=True)
    os.write(ours, b"Hi\n")
    read_until(r"[\s\S]{200}")
    chat.send_signal(signal.SIGINT)
    read_until(r"stopped[\s\S]*\n> ")
    os.write(ours, b"/exit\n")
    assert chat.wait(PATIENCE) == 0
    os.close(ours)
    os.close(theirs)


def test_status(server):
    table = run("status", server=server.address).stdout
    assert re.search(r"state +ready", table) and re.search("DEVICE KV +HOST KV", table)
    (group,) = json.loads(run("status", server=server.address, json=True).stdout)["groups"]
    assert int(group["capacity"]["device"]) == server.metric("kv_capacity_bytes", tier="device")


@pytest.mark.parametrize("pace", [{"concurrency": 4}, {"rate": 200}], ids=str)
def test_bench(server, pace):
    flags = {"server": server.address, "requests": 12, "prompt_tokens": 30, "output_tokens": 5}
    before = server.metric("generation_tokens_total")
    report = json.loads(run("bench", json=True, **flags, **pace).stdout)
    assert (report["completed"], report["prompt_tokens"], report["output_tokens"]) == (12, 360, 60)
    assert server.metric("generation_tokens_total") == before + 60
    first = report["latency_ms"]["first_token"]
    assert 0 < first["p50"] <= first["p99"] <= report["latency_ms"]["request"]["max"]
    assert "p99" in run("bench", **flags, **pace).stdout


@pytest.mark.parametrize(
    "command", ["run", "serve", "coordinator", "worker", "status", "context", "bench"]
)
def test_help(command):
    assert re.search(rf"^ +{command} +\w", run("--help").stdout, re.MULTILINE)
    result = run(command, "--help")
    assert result.returncode == 0
    assert f"longleaf {command}" in result.stdout


def test_mistakes_get_one_line(server, tmp_path):
    for flags, words in [
        ({"server": f"127.0.0.1:{free_port()}", "prompt": "Hi"}, "longleaf serve"),
        ({"server": server.url, "prompt": "Hi"}, "gRPC"),
        ({"server": server.address}, "--prompt"),
        ({"server": server.address, "prompt_file": tmp_path / "absent"}, "absent"),
        ({"server": server.address, "prompt": "Hi", "temperature": -1}, "temperature"),
    ]:
        result = run("run", **flags)
        (line,) = result.stderr.splitlines()
        assert result.returncode in (1, 2) and words in line


@pytest.fixture(scope="module")
def parisian(launch_shared, tmp_path_factory):
    """A server whose every answer is about Paris."""
    folder = tmp_path_factory.mktemp("parisian")
    save_reciter(folder, {"only": "Oh, Paris."}, tokenizer.TEMPLATE, unprompted="only")
    return launch_shared.serve(folder)


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.[ps][yh]")), ids=lambda p: p.name)
def test_example(parisian, example):
    env = environment({"no_proxy": "127.0.0.1"})
    if "grpcurl" in example.name:
        env["PATH"] += os.pathsep + str(Path(tool("grpcurl")).parent)
    address = parisian.address if "grpc" in example.name else f"127.0.0.1:{parisian.http_port}"
    program = [sys.executable, example] if example.suffix == ".py" else [example]
    output = subprocess.check_output([*program, address], env=env, text=True, timeout=PATIENCE)
    assert "Oh, Paris." in output
