"""The manual's code runs and prints what it shows, and its links and lists are whole."""

import re
import shlex
import sys

import pytest
from jupyter_client.manager import start_new_kernel

import remotedev
from remotedev import cli

from .support import ROOT, run_command

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
TUTORIAL = (ROOT / "docs/tutorial.md").read_text()


def examples(language):
    """Each block of code, with the output that follows it."""
    return re.findall(rf"(?s)```{language}\n(.*?)```\n\n```text\n(.*?)```", TUTORIAL)


def without_times(text):
    return re.sub(r" +[\d.]+  \S*(tutorial\.py):\d+", r" \1", text)


@pytest.mark.slow
def test_the_tutorials_script(tmp_path):
    code, shown = zip(*examples("python"), strict=True)
    (tmp_path / "tutorial.py").write_text("".join(code))
    done = run_command([sys.executable, "tutorial.py"], cwd=tmp_path)
    assert without_times(done.stdout) == without_times("".join(shown))
    assert done.stderr.count("RuntimeWarning") == 1


@pytest.mark.slow
def test_the_tutorials_notebook():
    def collect(message):
        content = message["content"]
        if "ename" in content:
            printed.append(f"{content['ename']}: {content['evalue']}\n")
        elif "data" in content:
            printed.append(content["data"]["text/plain"] + "\n")

    manager, client = start_new_kernel()
    printed, cells = [], examples("ipython")
    try:
        for code, _ in cells:
            client.execute_interactive(code, output_hook=collect, timeout=120)
    finally:
        client.stop_channels()
        manager.shutdown_kernel()
    assert printed == [shown for _, shown in cells] != []


@pytest.mark.slow
def test_the_commands_whose_output_is_shown():
    def run(page):
        command, shown = re.search(r"(?s)```console\n\$ (.*?)\n(.*?)```", page).groups()
        words = shlex.split(command.replace("ssh://gpubox", "local/cpu"))
        return run_command([sys.executable, "-m", *words]).stdout, shown

    printed, shown = run(PAGES[0].read_text())
    assert printed == shown
    printed, shown = (dict.fromkeys(re.findall(r"(?m)^.{12}", text)) for text in run(TUTORIAL))
    assert list(printed) == list(shown)


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_urls_suit_zsh(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), (file, anchor)
    assert not re.findall(r"remotedev \w+ [^\"\n]*ssh://\S*\?", page.read_text())


def test_the_reference_has_every_name_flag_and_variable():
    source = "".join(path.read_text() for path in (ROOT / "remotedev").rglob("*.py"))
    with open(cli.__file__) as file:
        flags = re.findall(r'"(--(?!version)[\w-]+)"', file.read())
    methods = [f"dev.{name}" for name in vars(remotedev.RemoteDevice) if name[0] != "_"]
    variables = re.findall(r'"(REMOTEDEV_\w+)"', source)
    reference = (ROOT / "docs/reference.md").read_text()
    assert not [n for n in (*remotedev.__all__, *methods, *flags, *variables) if n not in reference]
