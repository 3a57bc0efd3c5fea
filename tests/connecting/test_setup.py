"""`remotedev setup` with the real uv and sshd. Its packages come from a folder, not a network."""

import os
import sys
import sysconfig
import zipfile
from importlib.metadata import version

import pytest

import remotedev
from remotedev import RemoteDevice, cli


def add_wheel(folder, name, release, files):
    stem = f"{name}-{release}"
    files |= {
        f"{stem}.dist-info/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {release}\n",
        f"{stem}.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{stem}.dist-info/RECORD": "",
    }
    with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        for path, text in files.items():
            wheel.writestr(path, text)


@pytest.mark.slow
def test_setup_makes_the_environment_that_later_connections_use(
    sshd, tmp_path, monkeypatch, capsys
):
    def set_up(*packages):
        flags = [f"--env={name}={value}" for name, value in env.items()]
        status = cli.main(["setup", *flags, "ssh://testbox", *packages])
        return status, "".join(capsys.readouterr())

    # This environment's own torch, with no download.
    ours = {"torch.pth": f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})"}
    add_wheel(tmp_path, "torch", version("torch").partition("+")[0], ours)
    add_wheel(tmp_path, "numpy", version("numpy"), {})
    for release in version("wrapt"), "999":
        add_wheel(tmp_path, "wrapt", release, {"chosen.py": f"release = {release!r}"})
    (tmp_path / "uv.toml").write_text(
        f'offline = true\nno-index = true\nfind-links = ["{tmp_path}"]\n'
    )
    env = {"HOME": tmp_path, "UV_CONFIG_FILE": tmp_path / "uv.toml", "UV_TORCH_BACKEND": "cpu"}
    env["PATH"] = f"{os.path.dirname(sys.executable)}:/usr/bin:/bin"
    monkeypatch.setenv("PATH", sshd.environment["PATH"])
    folder = tmp_path / ".local/share/remotedev"

    status, said = set_up("wrapt")
    assert status == 0, said
    assert f"with torch=={version('torch').partition('+')[0]}, numpy==" in said
    made = sorted(folder.iterdir())
    assert "already has" in set_up()[1]
    status, said = set_up("unheard-of")
    assert (status, sorted(folder.iterdir())) == (1, made)
    assert "Nothing was changed" in said
    assert "is not a package" in set_up("a; b")[1]
    with remotedev.connect("made", "ssh://testbox", env={"HOME": tmp_path}, timeout=240):
        dev = RemoteDevice("made")
        assert dev.run(lambda: sys.prefix) == str((folder / "environment").resolve())
        assert dev.run(lambda: __import__("chosen").release) == version("wrapt")
        monkeypatch.setitem(sys.modules, "absent", library := type(sys)("absent"))
        exec("class Thing: pass", vars(library))
        with pytest.raises(ModuleNotFoundError, match="remotedev setup"):
            dev.run(library.Thing)
