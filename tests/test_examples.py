"""Every example runs: the files in examples/, and each Python block of the manual."""

import re
import subprocess
import sys

import pytest

import vthreads
from tests.support import ROOT, environment, program

DEMO = ROOT / "examples" / "demo.py"
EXAMPLES = sorted(set((ROOT / "examples").glob("*.py")) - {DEMO})
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCKS = {
    f"{page.name}-{number}": block
    for page in PAGES
    for number, block in enumerate(re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text()), 1)
}


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, env=environment(), **options)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_an_example_runs(path):
    assert run(sys.executable, path)


@pytest.mark.slow
@pytest.mark.parametrize("block", BLOCKS.values(), ids=BLOCKS)
def test_a_block_of_the_manual_runs(block, tmp_path):
    (tmp_path / "example.py").write_text(block)
    if re.search(r"(?m)^def test_", block):
        output = run(sys.executable, "-m", "pytest", "-q", "example.py", cwd=tmp_path)
        assert f"{block.count('def test_')} passed" in output
    else:
        run(sys.executable, "example.py", cwd=tmp_path)


def test_the_reference_has_every_public_name():
    reference = (ROOT / "docs" / "api.md").read_text()
    assert [name for name in vthreads.__all__ if f"`{name}" not in reference] == []
    modules = "celery", "django", "gunicorn", "opentelemetry", "testing"
    assert sorted(vthreads.__all__) == [
        name for name in dir(vthreads) if name[0] != "_" and name not in modules
    ]


def test_links_between_pages_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


@pytest.mark.slow
def test_the_demo_serves_all_its_clients_on_a_few_os_threads():
    output = run(sys.executable, DEMO, "--only", "virtual")
    assert "5000 of 5000 bodies right" in output
    assert int(re.search(r"(\d+) OS threads", output)[1]) < 300


def test_the_demo_copes_with_a_low_open_file_limit():
    output = run(
        "sh", "-c", 'ulimit -n 256 && exec "$@"', "-", sys.executable, DEMO, "--clients=300"
    )
    assert output.count("300 of 300 bodies right") == 2 and "open-file limit" in output


@pytest.mark.slow
@pytest.mark.parametrize("client", ["urllib", "requests"])
def test_the_demos_job_over_tls(client):
    def script():
        import ssl
        import sys
        import urllib.request

        import requests
        import trustme

        import vthreads
        from examples import demo

        vthreads.patch_all()
        authority = trustme.CA()
        serving = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        authority.issue_cert("127.0.0.1").configure_cert(serving)
        trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        authority.configure_trust(trusting)
        handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=trusting)
        demo.OPENER = urllib.request.build_opener(*handlers)

        def with_requests(url):
            with requests.Session() as session:
                session.trust_env = False
                return session.get(url, verify=bundle, timeout=60).content

        with authority.cert_pem.tempfile() as bundle:
            fetch = with_requests if sys.argv[1] == "requests" else demo.download
            right, _, os_threads = demo.serve_and_fetch(500, fetch, serving)
        assert right == 500 and os_threads < 300

    program(script, client)
