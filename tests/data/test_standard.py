"""Every address here is that of a server on loopback, the sets' own ones included."""

import functools
import hashlib
import http.server
import json
import stat
import threading
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest

from compressai_runner.cli import main
from compressai_runner.curves.result.sets import SETS
from compressai_runner.data import fetching
from compressai_runner.media.folders import list_images

TECNICK = "TESTIMAGES/RGB/RGB_OR_1200x1200"


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    """Serves the folder `public`, and lists what was asked for."""
    asked = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *arguments):
            asked.append(self.path)

        def log_message(self, *arguments):
            pass

    (tmp_path / "public").mkdir()
    handler = functools.partial(Handler, directory=tmp_path / "public")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        server.asked, server.address = asked, f"http://127.0.0.1:{server.server_port}"
        for name, entry in SETS.items():
            download = entry.download and replace(entry.download, address=server.address)
            monkeypatch.setitem(SETS, name, replace(entry, download=download))
        monkeypatch.setenv("COMPRESSAI_RUNNER_DATA", "home")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server
        server.shutdown()


def zipped(path, entries):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in entries.items():
            archive.writestr(name, content)
    return str(path)


def publish(name, *files):
    sums = {Path(f).name: hashlib.sha256(Path(f).read_bytes()).hexdigest() for f in files}
    SETS[name] = replace(SETS[name], download=replace(SETS[name].download, files=sums))


@pytest.fixture
def div2k(photos):
    entries = {f"valid/{file.name}": file.read_bytes() for file in photos.glob("test/*")}
    junk = {"__MACOSX/valid/._0.png": b"x", "valid/.DS_Store": b"x", "readme.txt": b"x"}
    publish("div2k-valid", archive := zipped("public/set.zip", entries | junk))
    return Path(archive)


@pytest.mark.slow
def test_a_fetched_set_is_listed_and_scored_by_its_name(div2k, photos, server, train, capsys):
    assert main(["data", "DIV2K-valid"]) == main(["data", "data:div2k-valid"]) == 0
    assert server.asked == ["/set.zip"]
    root, names, _ = list_images("data:div2k-valid", "infer")
    assert names == ["0.png", "1.png", "2.png"]
    assert all((root / n).read_bytes() == (photos / "test" / n).read_bytes() for n in names)
    assert not list(Path("home").rglob("*.zip"))
    capsys.readouterr()
    assert main(["data"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines if " fetched " in line] == ["div2k-valid"]
    runner = train("steps=1", "loaders.infer.path=data:div2k-valid", "callbacks.rd_plot=null")
    assert runner.results["infer"]["data"]["count"] == 3
    assert main(["evaluate", "jpeg:50", "--data", "data:div2k-valid", "--out", "jpeg.json"]) == 0
    assert json.loads(Path("jpeg.json").read_text())["data"]["count"] == 3


def test_training_names_the_command_and_never_downloads(tiny, div2k, server, capsys):
    assert main(["train", "--config", str(tiny), "loaders.train.path=data:div2k-valid"]) == 2
    assert "compressai-runner data div2k-valid" in capsys.readouterr().err
    assert main(["data", "kodac"]) == 2
    assert "Did you mean 'kodak'?" in capsys.readouterr().err
    assert server.asked == []


def test_an_archive_fetched_by_hand_works_and_stays(div2k, server):
    before = div2k.read_bytes()
    assert main(["data", "div2k-valid", "--from", str(div2k)]) == 0
    assert len(list_images("data:div2k-valid", "train")[1]) == 3
    assert div2k.read_bytes() == before and server.asked == []


@pytest.mark.parametrize("source", ["renamed.zip", "public", "{server}/{name}"])
def test_the_other_archive_of_a_set_is_taken_too(source, server):
    entry = SETS["clic-pro-valid"].download
    (name,) = entry.other_archives
    archive = Path(zipped(f"public/{name}", {"valid/a.png": b"x", "__MACOSX/valid/._a.png": b"x"}))
    Path("renamed.zip").symlink_to(archive)
    command = ["data", entry.name, "--from", source.format(server=server.address, name=name)]
    assert main(command) != 0  # it is checked, against the real one's sum
    entry = replace(entry, other_archives={name: hashlib.sha256(archive.read_bytes()).hexdigest()})
    SETS["clic-pro-valid"] = replace(SETS["clic-pro-valid"], download=entry)
    assert main(command) == 0
    assert list_images(f"data:{entry.name}", "infer")[1] == ["a.png"]


@pytest.mark.parametrize(("source", "status"), [([], 1), (["--from", "public"], 2)])
def test_a_wrong_checksum_leaves_no_set(div2k, source, status, capsys):
    zipped(div2k, {"other.png": b"x"})
    assert main(["data", "div2k-valid", *source]) == status
    assert ("SHA-256" if source else "checksum") in capsys.readouterr().err
    assert not Path("home/div2k-valid").exists() and div2k.exists()


def test_a_failed_download_goes_on_from_its_whole_files_and_hides_the_login(server, capsys):
    for name in ("a.png", "b.png"):
        Path("public", name).write_text(name)
    publish("kodak", "public/a.png", "public/b.png")
    Path("public/b.png").rename("b.png")
    command = ["data", "kodak", "--from", server.address.replace("//", "//me:hunter22@")]
    assert main(command) == 1
    Path("b.png").rename("public/b.png")
    assert main(command) == 0
    assert server.asked == ["/a.png", "/b.png", "/b.png"]
    said = "".join(capsys.readouterr())
    assert "HTTP 404" in said
    assert "hunter22" not in said + Path("home/kodak/.source.json").read_text()


def test_no_entry_of_an_archive_leaves_the_sets_folder(tmp_path):
    link = zipfile.ZipInfo(f"{TECNICK}/link.png")
    link.external_attr = (stat.S_IFLNK | 0o777) << 16
    entries = {f"{TECNICK}/{n}.png": b"x" for n in range(97)}
    entries |= {f"../../{TECNICK}/up.png": b"x", f"{tmp_path}/{TECNICK}/root.png": b"x"}
    entries |= {link: b"../../elsewhere", "TESTIMAGES/GRAY/GRAY_OR_1200x1200/gray.png": b"x"}
    assert main(["data", "tecnick", "--from", zipped("t.zip", entries)]) == 0
    written = list(tmp_path.rglob("*.png"))
    assert len(written) == 100 and not any(file.is_symlink() for file in written)
    assert {file.parent for file in written} == {tmp_path / "home" / "tecnick"}


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        (None, "cannot be unzipped"),
        ({f"{TECNICK}/0.png": b"x"}, "holds 1 images, not 100"),
        ({f"{n}/{TECNICK}/0.png": b"x" for n in range(100)}, "two images of one name"),
        ({f"{TECNICK}/{n}.png": bytes(1000) for n in range(100)}, "would unpack to over"),
    ],
)
def test_a_wrong_archive_without_a_checksum_is_refused_and_not_kept(
    entries, message, monkeypatch, capsys
):
    monkeypatch.setattr(fetching, "MAX_UNPACKED_BYTES", 10_000)
    Path("public/testimages.zip").write_text("<html>Your download will start shortly")
    if entries:
        zipped("public/testimages.zip", entries)
    assert main(["data", "tecnick"]) == 2
    assert message in capsys.readouterr().err
    assert [path.name for path in Path("home").iterdir()] == [".tecnick.lock"]


def test_a_folder_of_the_users_is_not_overwritten(div2k, capsys):
    Path("home/div2k-valid").mkdir(parents=True)
    Path("home/div2k-valid/0.png").write_text("mine")
    assert main(["data", "div2k-valid"]) == 2
    assert Path("home/div2k-valid/0.png").read_text() == "mine"


@pytest.mark.slow
@pytest.mark.parametrize("way", ["server", "folder", "zip"])
def test_the_real_kodak_files_pass_their_checksums(outside_data, way):
    files = sorted((outside_data / "kodak").glob("*.png"))
    for file in files:
        Path("public", file.name).symlink_to(file)
    source = {"server": [], "folder": ["--from", "public"], "zip": ["--from", "k.zip"]}[way]
    if way == "zip":
        zipped("k.zip", {f"Kodak/{file.name.upper()}": file.read_bytes() for file in files})
    assert main(["data", "kodak", *source]) == 0
    assert list_images("data:kodak", "infer")[1] == [file.name for file in files]
