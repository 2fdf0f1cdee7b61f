"""What a user installs, in new environments outside the checkout. `make test-wheel` runs these."""

import importlib.metadata
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import textwrap
import zipfile
from pathlib import Path

import pytest
from packaging import tags, utils

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[3]
UV = Path(sys.executable).with_name("uv")
TORCH = f"torch=={importlib.metadata.version('torch').partition('+')[0]}"
HOST = platform.machine()
WHEELS = sorted(ROOT.glob("dist/*.whl"))
ARCHITECTURES = sorted({HOST} | {wheel.stem.partition("_2_28_")[2] for wheel in WHEELS})
# Those that a supported PyTorch has.
PYTHONS = ["3.10", "3.11", "3.12", "3.13", "3.14", "3.15"]
MAX_BYTES = 40_000_000
# Those of the libraries that manylinux promises which the extension may use.
ON_EVERY_SYSTEM = r"ld-linux.*|lib(c|m|dl|pthread|rt|gcc_s|z)\.so\.\d"
# These lead to the model hub, and to what has been fetched from it.
HUB = {"HF_HOME": str(Path.home() / ".cache/huggingface")} | {
    name: value
    for name, value in os.environ.items()
    if re.fullmatch(r"HF_.*|SSL_CERT_.*|REQUESTS_CA_BUNDLE|.*_proxy", name, re.IGNORECASE)
}

each_wheel = pytest.mark.parametrize("built", WHEELS, ids=lambda wheel: wheel.stem)


def check(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


class Environment:
    """Nothing is on its PATH but its own scripts, so there is no compiler."""

    def __init__(self, folder, *packages):
        self.folder, self.bin = folder, folder / "venv/bin"
        check(sys.executable, "-m", "venv", "--without-pip", folder / "venv")
        self.install(*packages)

    def install(self, *packages):
        check(UV, "pip", "install", "--python", self.bin / "python", *packages, cwd=self.folder)

    def run(self, program, *arguments):
        variables = {"PATH": str(self.bin), "HOME": str(self.folder), **HUB}
        return check(self.bin / program, *arguments, cwd=self.folder, env=variables)

    def run_source(self, source):
        script = self.folder / "script.py"
        script.write_text(textwrap.dedent(source))
        return self.run("python", script)

    def run_readme(self):
        for path in (ROOT / "README.md", ROOT / "tests/python/manual/pages.py"):
            shutil.copy(path, self.folder)
        self.run_source(f"""
            import pathlib, pages, vitrify

            assert vitrify.__file__.startswith({str(self.folder)!r})
            pages.run(pathlib.Path("README.md"))
            assert "libLLVM" not in pathlib.Path("/proc/self/maps").read_text()
        """)

    def run_demo(self):
        self.install("pillow", "timm", "torchvision", TORCH)
        for name in ("demo.py", "coffee.jpg"):
            shutil.copy(ROOT / "examples" / name, self.folder)
        # It fails by itself if its answer is not eager's.
        assert "espresso" in self.run("python", "demo.py", "--untimed")

    def run_language_model(self, folder):
        self.run_source(f"""
            import importlib.util, json, pathlib, vitrify

            assert not any(map(importlib.util.find_spec, ["torch", "transformers", "tokenizers"]))
            prompt, text = json.loads(pathlib.Path("{folder}/eager.json").read_text())
            assert vitrify.load("{folder}/model.vitrify").generate(prompt, max_tokens=12) == text
        """)


def the_wheel_among(accepted):
    accepted = set(accepted)
    found = [wheel for wheel in WHEELS if accepted & utils.parse_wheel_filename(wheel.name)[3]]
    assert len(found) == 1, "run `make wheels` first"
    return found[0]


def tool(name):
    return Path(check(ROOT / "scripts/fetch-tool.sh", name).strip())


@pytest.fixture(scope="module")
def wheel():
    return the_wheel_among(tags.sys_tags())


@pytest.fixture(scope="module")
def with_torch(wheel, tmp_path_factory):
    return Environment(tmp_path_factory.mktemp("with-torch"), wheel, TORCH)


@pytest.fixture(scope="module")
def language_model(with_torch, tmp_path_factory):
    """A folder with a model that the wheel has saved, and what transformers makes of a prompt."""
    folder = tmp_path_factory.mktemp("language-model")
    with_torch.install(f"transformers=={importlib.metadata.version('transformers')}", TORCH)
    with_torch.run_source(f"""
        import json, pathlib, transformers, vitrify

        name, prompt = "distilbert/distilgpt2", "Glass is made by melting"
        model = transformers.AutoModelForCausalLM.from_pretrained(name)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        vitrify.export_application(model, tokenizer).save("{folder}/model.vitrify")
        tokens = tokenizer(prompt, return_tensors="pt").input_ids
        made = model.generate(tokens, max_new_tokens=12, do_sample=False)[0, tokens.shape[1] :]
        pathlib.Path("{folder}/eager.json").write_text(json.dumps([prompt, tokenizer.decode(made)]))
    """)
    assert json.loads((folder / "eager.json").read_text())[1].strip()
    yield folder
    shutil.rmtree(folder)


@each_wheel
def test_a_wheel_is_small_and_holds_only_the_typed_package(built):
    assert built.stat().st_size < MAX_BYTES
    names = zipfile.ZipFile(built).namelist()
    assert {"vitrify/py.typed", "vitrify/_core.pyi"} <= set(names)
    assert any(name.endswith("licenses/llvm.txt") for name in names)
    allowed = r".*/|vitrify/.*\.(pyi?|typed)|vitrify/_core\..*\.so|vitrify(\.libs|-.*-info)/.*"
    assert [name for name in names if not re.fullmatch(allowed, name)] == []


@each_wheel
def test_a_wheel_brings_every_library_that_it_needs(built, tmp_path):
    zipfile.ZipFile(built).extractall(tmp_path)
    libraries = list(tmp_path.rglob("*.so*"))
    dynamic = check(shutil.which("readelf", path=os.defpath), "--dynamic", *libraries)
    needed = set(re.findall(r"\(NEEDED\).*\[(.*)\]", dynamic))
    assert "libc.so.6" in needed
    outside = needed - {library.name for library in libraries}
    assert [name for name in outside if not re.fullmatch(ON_EVERY_SYSTEM, name)] == []


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_wheel_for_later_pythons_keeps_to_the_stable_abi(architecture):
    built = the_wheel_among([tags.Tag("cp312", "abi3", f"manylinux_2_28_{architecture}")])
    check(UV.with_name("abi3audit"), "--strict", built)


@pytest.mark.parametrize("release", PYTHONS)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_each_python_has_a_wheel_that_runs_on_glibc_2_28(architecture, release, tmp_path):
    """auditwheel cannot tell: a function that this glibc lacks has no version in the extension."""
    version = tuple(map(int, release.split(".")))
    abi = "cp" + release.replace(".", "")
    built = the_wheel_among(tags.cpython_tags(version, [abi], [f"manylinux_2_28_{architecture}"]))
    target = ["--python-version", release, "--python-platform", f"{architecture}-manylinux_2_28"]
    site = ["--python", sys.executable, "--target", tmp_path / "site", "--only-binary", ":all:"]
    check(UV, "pip", "install", *target, *site, built, "safetensors", cwd=tmp_path)

    python = tool(f"python-{release}-{architecture}")
    glibc = tool(architecture) / f"{architecture}-conda-linux-gnu/sysroot/lib64"
    command = [] if architecture == HOST else [shutil.which(f"qemu-{architecture}")]
    assert all(command), "install qemu-user"
    command += [next(glibc.glob("ld-linux*")), "--library-path", f"{glibc}:{python}/lib"]
    command += [python / "bin/python", Path(__file__).with_name("bare_use.py")]
    variables = {"HOME": str(tmp_path), "PYTHONPATH": "site", "LD_BIND_NOW": "1"}
    assert check(*command, ROOT / "tests/formats/2", cwd=tmp_path, env=variables) == "glibc 2.28\n"


def test_the_readme_and_the_command_run_with_no_compiler(with_torch):
    with_torch.run_readme()
    assert "gave eager's answer" in with_torch.run("vitrify", "doctor")


def test_the_demo_runs(with_torch):
    with_torch.run_demo()


def test_a_saved_language_model_runs_without_pytorch(wheel, language_model, tmp_path):
    Environment(tmp_path, wheel).run_language_model(language_model)


def test_a_saved_program_runs_with_nothing_but_numpy(wheel, with_torch, tmp_path):
    with_torch.run_source(f"""
        import numpy, torch, vitrify

        model, x = torch.nn.Sequential(torch.nn.Linear(8, 4), torch.nn.GELU()), torch.randn(3, 8)
        vitrify.export(model.eval(), (x,)).save("{tmp_path}/model.vitrify")
        numpy.savez("{tmp_path}/eager.npz", x=x.numpy(), y=model(x).detach().numpy())
    """)
    bare = Environment(tmp_path, "--no-deps", wheel, "numpy")
    bare.run_source("""
        import importlib.util, numpy, vitrify

        assert not importlib.util.find_spec("torch") and not importlib.util.find_spec("rich")
        eager = numpy.load("eager.npz")
        y = vitrify.load("model.vitrify")(eager["x"])
        numpy.testing.assert_allclose(y, eager["y"], rtol=1e-5, atol=1e-6)
    """)
    bare.install(wheel)
    assert str(tmp_path) in bare.run("vitrify", "cache")


@pytest.mark.parametrize("first", ["vitrify", "numba, triton"])
def test_it_shares_a_process_with_other_copies_of_llvm(with_torch, first):
    """Each generates code between the others' turns. Triton can, for a GPU that is not there."""
    with_torch.install("numba", "triton", TORCH)
    with_torch.run_source(f"""
        import os, sys

        sys.setdlopenflags(os.RTLD_GLOBAL | os.RTLD_NOW)  # The worst case for clashes of names.
        import {first}
        sys.setdlopenflags(os.RTLD_NOW)

        import tempfile, numba, torch, triton, vitrify
        import triton.language as tl
        from triton.backends.compiler import GPUTarget

        os.environ["VITRIFY_CACHE_DIR"] = os.environ["TRITON_CACHE_DIR"] = tempfile.mkdtemp(dir=".")

        @triton.jit
        def fill(pointer, value: tl.constexpr):
            tl.store(pointer, value)

        for turn in (2, 3):
            kernels, x = vitrify.statistics().kernels_compiled, torch.randn(9)
            options = {{"require_full_compilation": True}}
            function = torch.exp if turn == 2 else torch.tanh
            compiled = torch.compile(lambda x: function(x), backend="vitrify", options=options)
            torch.testing.assert_close(compiled(x), function(x))
            assert vitrify.statistics().kernels_compiled > kernels

            assert numba.njit(lambda x: x * turn)(7) == 7 * turn

            types = {{"pointer": "*i32", "value": "constexpr"}}
            source = triton.compiler.ASTSource(fill, types, {{"value": turn}})
            assert "st.global" in triton.compile(source, GPUTarget("cuda", 80, 32)).asm["ptx"]
    """)


def test_pip_builds_and_installs_the_last_commit(language_model, tmp_path):
    environment = Environment(tmp_path, "pip")
    variables = os.environ | {"TMPDIR": str(tmp_path)}
    if shutil.which("ccache"):  # With the paths and flags of build/, little is compiled again.
        variables |= {
            "CCACHE_BASEDIR": str(tmp_path),
            "CMAKE_ARGS": "-DCMAKE_CXX_COMPILER_LAUNCHER=ccache -DVITRIFY_WERROR=ON",
            "CXX": os.environ.get("CXX", "c++"),
            "SKBUILD_BUILD_DIR": "build",
        }
    pip = [environment.bin / "python", "-m", "pip"]
    check(*pip, "install", f"git+file://{ROOT}", cwd=tmp_path, env=variables)
    environment.run_language_model(language_model)
    environment.run_demo()
    environment.run_readme()
