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


def example(name, *arguments):
    return [sys.executable, EXAMPLES / f"{name}.py", *arguments]


def test_quickstart():
    assert "accuracy 100%" in run_command(example("quickstart")).stdout


@pytest.mark.slow
def test_the_two_rpc_scripts_both_exit_cleanly():
    environment = rpc_environment()
    with running(example("rpc_peer"), env=environment) as peer:
        assert MATCHES in run_command(example("rpc_client"), env=environment).stdout
        assert peer.wait(60) == 0


@pytest.mark.slow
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
@pytest.mark.slow
def test_on_spawned_workers(name):
    assert MATCHES in run_command(example(name)).stdout


@pytest.mark.parametrize("workers", ["1", "8"])
@pytest.mark.slow
def test_data_parallel_on_any_number_of_workers(workers):
    assert MATCHES in run_command(example("data_parallel", "--workers", workers)).stdout


@pytest.mark.slow
def test_ddp():
    assert MATCHES in run_command(example("ddp")).stdout


@pytest.mark.slow
def test_across_network_namespaces(tmp_path):
    with servers.hosts(2) as (laptop, box), servers.sshd(tmp_path, box.address, box.prefix) as sshd:
        specs = [f"ssh://{host}/cpu?python={sys.executable}" for host in ("testbox", "noisybox")]
        for name in PARALLEL:
            command = [*laptop.prefix, *example(name, "--devices", *specs)]
            assert MATCHES in run_command(command, env=sshd.environment).stdout


@pytest.mark.slow
def test_pagerank_of_a_file(tmp_path):
    (tmp_path / "edges").write_text("source,target,weight\na,b,1\nb,c,1\n\nc,a,0.5\nc,d,0.5\n")
    output = run_command(example("pagerank", "--workers", "3", tmp_path / "edges")).stdout
    assert output.startswith("c\t0.3078")
    assert MATCHES in output


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("My graph\nsource,target,weight\na,b,1", 1),
        ("from,to,cost\na,b,1", 1),
        *(
            (f"source,target,weight\na,b,1\n{row}", 3)
            for row in ("a;b;0,5", "a,b,0,5", "a,,1", "a, b,1", "a,b,heavy", "a,b,nan", '"a,b,1')
        ),
    ],
)
def test_anything_but_the_stated_format_is_refused_with_its_line(tmp_path, monkeypatch, text, line):
    (tmp_path / "edges").write_text(text)
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", ["pagerank", str(tmp_path / "edges")])
    with pytest.raises(SystemExit, match=f"edges, line {line}: "):
        runpy.run_path(str(EXAMPLES / "pagerank.py"))
