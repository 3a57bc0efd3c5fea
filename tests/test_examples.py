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


@pytest.mark.parametrize("workers", ["1", "8", "3"])
@pytest.mark.slow
@pytest.mark.sliced
def test_data_parallel_on_any_number_of_workers(workers):
    assert MATCHES in run_command(example("data_parallel", "--workers", workers)).stdout


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ddp", "fsdp"])
def test_with_a_process_for_each_rank(name):
    assert MATCHES in run_command(example(name)).stdout


@pytest.mark.slow
@pytest.mark.sliced
@pytest.mark.parametrize("name", PARALLEL)
def test_across_network_namespaces(tmp_path, name):
    with servers.hosts(2) as (laptop, box), servers.sshd(tmp_path, box.address, box.prefix) as sshd:
        specs = [f"ssh://{host}/cpu?python={sys.executable}" for host in ("testbox", "noisybox")]
        command = [*laptop.prefix, *example(name, "--devices", *specs)]
        assert MATCHES in run_command(command, env=sshd.environment).stdout


@pytest.fixture
def pagerank(dev, other, tmp_path, monkeypatch, capsys):
    """Runs the example in this process, on a file with this text."""

    def run(text):
        (tmp_path / "edges").write_text(text)
        devices = "--devices", dev.worker, other.worker
        monkeypatch.setattr(sys, "argv", ["pagerank", str(tmp_path / "edges"), *devices])
        runpy.run_path(str(EXAMPLES / "pagerank.py"))
        return capsys.readouterr().out

    monkeypatch.syspath_prepend(EXAMPLES)
    return run


EDGES = "source,target,weight\na,b,1\nb,NA,1\n\nNA,a,0.5\nNA,d,0.5\n"
FORMS = {
    "plain": EDGES,
    "capitals": "\ufeff" + EDGES.replace("source,target,weight", "Source,Target,Weight"),
    "semicolons": EDGES.replace(",", ";").replace("\n", "\r\n"),
    "unweighted": "source,target\na,b\nb,NA\nNA,a\nNA,d\n",
    "tabs": EDGES.replace(",", "\t"),
    "spaces": EDGES.replace(",", "  "),
    "padded": EDGES.replace(",", ", "),
    "reordered": 'weight,note,target,source\n1,"x, y",b,a\n1,,NA,b\n.5,,a,NA\n.5,,d,NA\n,,,',
}


@pytest.mark.parametrize("form", FORMS)
def test_pagerank_reads_a_file_as_people_save_it(pagerank, form):
    output = pagerank(FORMS[form])
    assert output.startswith("NA\t0.3078")
    assert MATCHES in output


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "cannot read"),
        ("from,to,cost\na,b,1", "expected a heading"),
        ("source,target,weight\na,b,0,5", "Expected 3 fields in line 2"),
        ("source;target;weight\na;b;0,5", "'0,5'.*such as 0.5"),
        *((EDGES + row, "not two names") for row in ("a,,1", "a,b", "a,b,heavy", "a,b,-1")),
    ],
)
def test_pagerank_says_what_is_wrong_with_a_file(pagerank, text, message):
    with pytest.raises(SystemExit, match=message):
        pagerank(text)
