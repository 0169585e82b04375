"""The package's metadata, and the sdist and wheel that it builds."""

import email
import os
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
from packaging.version import Version

import orthostrat
from orthostrat._cli import main

ROOT = Path(__file__).parents[2]
BUILD_SECONDS = 900


@pytest.fixture(scope="module")
def metadata(tmp_path_factory):
    folder = tmp_path_factory.mktemp("metadata")
    run(sys.executable, "setup.py", "--quiet", "egg_info", "--egg-base", folder, cwd=ROOT)
    return email.message_from_bytes((folder / "orthostrat.egg-info/PKG-INFO").read_bytes())


def test_the_metadata_and_the_command_give_the_modules_version(metadata, capsys):
    assert metadata["Version"] == orthostrat.__version__ == str(Version(orthostrat.__version__))
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["run", "--version"])
    assert capsys.readouterr().out == f"orthostrat {orthostrat.__version__}\n"


def test_the_metadata_has_a_licence_expression_that_names_the_licence_file(metadata):
    assert metadata["License-Expression"] == "Apache-2.0"
    text = (ROOT / metadata["License-File"]).read_text("utf-8")
    assert text.split()[:4] == ["Apache", "License", "Version", "2.0,"]


def test_nothing_is_required_and_the_extras_ask_for_what_the_code_checks(metadata):
    def checked(extra, path, pattern):
        found = re.search(pattern, (ROOT / "orthostrat" / path).read_text("utf-8"))
        return '{}>={}.{}; extra == "{}"'.format(*found.groups(), extra)

    framework = r'require\w*\("\w+", "(\w+)", \((\d+), (\d+)\)\)'
    assert metadata.get_all("Requires-Dist") == [
        checked("mpi", "_job/mpi.py", r"needs (mpi4py) (\d+)\.(\d+) or later"),
        checked("paddle", "paddle/__init__.py", framework),
        checked("torch", "torch/__init__.py", framework),
    ]


def run(*command, cwd=None):
    """As a user would, without the flags and paths of this test run."""
    unwanted = ("CFLAGS", "LDFLAGS", "LD_PRELOAD", "PYTHONPATH")
    environ = {name: value for name, value in os.environ.items() if name not in unwanted}
    done = subprocess.run(
        command, cwd=cwd, env=environ, capture_output=True, text=True, timeout=BUILD_SECONDS
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def build(kind, source):
    code = f"from setuptools import build_meta; build_meta.build_{kind}('dist')"
    run(sys.executable, "-c", code, cwd=source)
    (built,) = (source / "dist").iterdir()
    return built


def files(folder, *suffixes):
    found = (path for path in (ROOT / folder).rglob("*") if path.suffix in suffixes)
    return {str(path.relative_to(ROOT)) for path in found}


@pytest.mark.slow
def test_the_sdist_builds_a_whole_stripped_wheel_with_no_build_path(tmp_path):
    tree, stem = tmp_path / "tree", f"orthostrat-{orthostrat.__version__}"
    shutil.copytree(ROOT, tree, ignore=shutil.ignore_patterns(".*", "build", "dist", "*.egg-info"))
    with tarfile.open(build("sdist", tree)) as sdist:
        in_sdist = {name.removeprefix(f"{stem}/") for name in sdist.getnames()}
        run("tar", "-xf", sdist.name, cwd=tmp_path)
    assert in_sdist >= files("csrc", ".c", ".h") | {"CHANGELOG.md", "LICENSE", "README.md"}
    assert not [name for name in in_sdist if name.endswith((".so", ".pyc"))]

    with zipfile.ZipFile(build("wheel", tmp_path / stem)) as wheel:
        contents = {name: wheel.read(name) for name in wheel.namelist()}
        wheel.extractall(installed := tmp_path / "installed")
    (extension,) = (name for name in contents if name.endswith(".so"))
    in_package = {name for name in contents if not name.startswith(f"{stem}.dist-info/")}
    assert in_package == files("orthostrat", ".py", ".pyi", ".typed") | {extension}
    assert contents[f"{stem}.dist-info/licenses/LICENSE"] == (ROOT / "LICENSE").read_bytes()
    metadata = email.message_from_bytes(contents[f"{stem}.dist-info/METADATA"])
    assert metadata["License-Expression"] == "Apache-2.0"
    assert metadata.get_all("Provides-Extra") == ["mpi", "paddle", "torch"]

    headers = run("readelf", "--wide", "--sections", "--dynamic", installed / extension)
    assert ".dynsym" in headers
    assert not re.findall(r"\.symtab|\.debug_\w+|RPATH|RUNPATH", headers)
    # The last of these is where the compiler found Python's headers.
    for path in (tmp_path, f"{sys.base_prefix}/include"):
        assert not [name for name, content in contents.items() if os.fsencode(path) in content]
    code = "import orthostrat as o; o.get_group().barrier(); print(o._core.__file__)"
    assert run(sys.executable, "-S", "-c", code, cwd=installed) == f"{installed / extension}\n"
