"""Every example runs, and agrees with a local result."""

import ast
import runpy
import sys

import pytest

from . import servers
from .support import ROOT, rpc_environment, run_command, running

EXAMPLES = ROOT / "examples"
MATCHES = "matches the local result: True"
PARALLEL = ["model_parallel", "data_parallel", "pagerank", "parameter_server"]
read_edges = runpy.run_path(str(EXAMPLES / "edge_lists.py"))["read"]


def example(name, *arguments):
    return [sys.executable, EXAMPLES / f"{name}.py", *arguments]


def test_quickstart():
    assert "accuracy 100%" in run_command(example("quickstart")).stdout


def test_the_two_rpc_scripts_both_exit_cleanly():
    environment = rpc_environment()
    with running(example("rpc_peer"), env=environment) as peer:
        assert MATCHES in run_command(example("rpc_client"), env=environment).stdout
        assert peer.wait(60) == 0


def test_remote_module():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    text, stats = map(ast.literal_eval, run_command(example("remote_module")).stdout.splitlines())
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    prompt = tokenizer("The old lighthouse was built", return_tensors="pt")
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    assert text == tokenizer.decode(model.generate(**prompt, max_new_tokens=16, do_sample=False)[0])
    assert stats["round_trips"] <= 3
    assert stats["bytes_sent"] + stats["bytes_received"] < 10**6


@pytest.mark.parametrize("name", PARALLEL)
def test_on_spawned_workers(name):
    assert MATCHES in run_command(example(name)).stdout


@pytest.mark.parametrize("workers", ["1", "8"])
def test_data_parallel_on_any_number_of_workers(workers):
    assert MATCHES in run_command(example("data_parallel", "--workers", workers)).stdout


def test_across_network_namespaces(tmp_path):
    with servers.hosts(2) as (laptop, box), servers.sshd(tmp_path, box.address, box.prefix) as sshd:
        specs = [f"ssh://{host}/cpu?python={sys.executable}" for host in ("testbox", "noisybox")]
        for name in PARALLEL:
            command = [*laptop.prefix, *example(name, "--devices", *specs)]
            assert MATCHES in run_command(command, env=sshd.environment).stdout


def test_pagerank_of_a_file(tmp_path):
    (tmp_path / "edges").write_text("a b\nb c\nc a\nc d\n")
    output = run_command(example("pagerank", "--workers", "3", tmp_path / "edges")).stdout
    assert output.startswith("c\t0.3078")
    assert MATCHES in output


@pytest.mark.parametrize(
    "saved",
    [
        b"1 2\n2   3 # why\n",
        b"# comment\r\n% more\r\n1\t2\r\n\r\n2\t3",
        b'\xef\xbb\xbfSource,Target\n1, 2,\n,,\n"2","3"\n',
        "from;to\n1;2\n2;3\n".encode("utf-16"),
    ],
)
def test_edge_lists_as_people_save_them(tmp_path, saved):
    (tmp_path / "edges").write_bytes(saved)
    assert read_edges(tmp_path / "edges") == [("1", "2", 1), ("2", "3", 1)]


@pytest.mark.parametrize("line", ["3", "3,,4", "3 4 heavy", "3 4 5 6", "#N/A,4", "from,to"])
def test_a_bad_edge_is_named(tmp_path, line):
    (tmp_path / "edges").write_text(f"1 2\n{line}\n")
    with pytest.raises(ValueError, match="line 2"):
        read_edges(tmp_path / "edges")
