"""`anabranch submit`, run as a user runs it, against Ray's real Jobs server."""

import json
import os
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import threading
from contextlib import chdir, closing
from http.server import HTTPServer, SimpleHTTPRequestHandler
from importlib import metadata
from pathlib import Path
from textwrap import dedent
from zipfile import ZipFile

import pytest
from click.testing import CliRunner
from ray.job_submission import JobStatus, JobSubmissionClient

import anabranch as ab
from anabranch.cli import main
from anabranch.cli.folder import FOLDER_BYTES_MAX, paths_to_ship
from anabranch_actors.jobs import JobServer, Software
from tests.services.cluster import start_cluster
from tests.services.programs import CHECKOUT, installed

ANABRANCH = Path(sys.executable).with_name("anabranch")
SECRET = "s3cret-$HOME-${HOME}-${UNSET}-$$"

# Ends only when the test makes the file that it is given.
GATED = """
    import os, sys, time
    print("waiting")
    while not os.path.exists(sys.argv[1]):
        time.sleep(0.05)
    print("last words")
    sys.exit(7)
"""


@pytest.fixture(scope="module")
def cluster():
    with start_cluster(jobs=True, num_cpus=0) as cluster:
        cluster.add_node(num_cpus=2)
        yield cluster


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    folder = tmp_path / "my project"
    folder.mkdir()
    monkeypatch.chdir(folder)
    write({"job.py": ""})
    return folder


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(dedent(text))


def submit(address, *arguments, timeout=100, **env):
    result = subprocess.run(
        [ANABRANCH, "submit", "--address", address, *arguments],
        env=os.environ | env,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    result.output = result.stdout + result.stderr
    return result


def refusal(address, *arguments, **env):
    result = submit(address, *arguments, timeout=15, **env)
    assert result.returncode in (1, 2)
    assert "Traceback" not in result.output
    return result.output


def report(result):
    """What a job printed after the word REPORT."""
    assert result.returncode == 0, result.output
    [line] = [line for line in result.stdout.splitlines() if line.startswith("REPORT ")]
    return json.loads(line.removeprefix("REPORT "))


@pytest.fixture
def gated_job(cluster, tmp_path):
    """A command whose job is running, its id, and the gate that ends it."""
    write({"job.py": GATED})
    gate = tmp_path / "gate"
    with subprocess.Popen(
        [ANABRANCH, "submit", "--address", cluster.jobs_url, "job.py", gate],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as command:
        try:
            job_id = command.stderr.readline().split()[2]
            next(line for line in command.stdout if line.startswith("waiting"))
            yield command, job_id, gate
        finally:
            gate.touch()


def test_output_arrives_while_the_job_runs_and_its_code_is_ours(gated_job):
    command, _, gate = gated_job
    gate.touch()
    assert command.stdout.read() == "last words\n"
    assert command.wait() == 7


def test_ctrl_c_stops_the_job_and_says_so(cluster, gated_job):
    command, job_id, _ = gated_job
    command.send_signal(signal.SIGINT)
    assert f"Stopping job {job_id}...\nStopped." in command.stderr.read()
    assert command.wait() == 130
    assert JobSubmissionClient(cluster.jobs_url).get_job_status(job_id) is JobStatus.STOPPED


def test_a_job_that_someone_else_stops_is_a_failure(cluster, gated_job):
    command, job_id, _ = gated_job
    JobSubmissionClient(cluster.jobs_url).stop_job(job_id)
    assert "was stopped on the cluster" in command.stderr.read()
    assert command.wait() == 1


def test_no_wait_prints_the_id_of_a_job_that_carries_on(cluster, tmp_path, monkeypatch):
    write({"job.py": GATED})
    result = submit(cluster.jobs_url, "--no-wait", "job.py", tmp_path / "gate")
    assert result.returncode == 0
    (tmp_path / "gate").touch()
    monkeypatch.setenv("RAY_API_SERVER_ADDRESS", cluster.jobs_url)
    assert JobServer(cluster.jobs_url).exit_code(result.stdout.strip()) == 7


def test_a_job_killed_after_printing_what_is_not_text_gives_its_output_and_code(cluster):
    output = "b'line\\r\\n' * 5000 + b'caf\\xe9\\nlast words\\n'"
    write({"job.py": f"import os; os.write(1, {output}); os.kill(os.getpid(), 9)"})
    result = submit(cluster.jobs_url, "job.py")
    assert result.returncode == 128 + signal.SIGKILL
    assert "line\n" * 5000 + "caf\\xe9\nlast words\n" in result.stdout
    assert result.stdout.count("line\n") == 5000


def test_arguments_and_variables_reach_the_job_and_its_branches_unchanged(cluster):
    script = "sub folder/it's.py"
    write(
        {
            "reading.py": """
                import os
                def variables(b):
                    return [os.getenv(n) for n in ("GIVEN", "TAKEN", "OTEL_SERVICE_NAME", "OTHER")]
            """,
            script: """
                import json, sys, anabranch as ab
                from reading import variables
                with ab.open() as rt:
                    print("REPORT", json.dumps([sys.argv[1:], variables(None), rt.run(variables)]))
            """,
        }
    )
    arguments = ["two words", "", "$HOME `id`; exit 3", "'\"*", "--no-wait", "--", "é\n"]
    result = submit(
        cluster.jobs_url,
        *("--env", f"GIVEN=a={SECRET}", "--env", "TAKEN", script, *arguments),
        TAKEN=SECRET,
        OTEL_SERVICE_NAME="shop",
        OTHER="stays here",
        RAY_ADDRESS="http://127.0.0.1:1",  # Ray's own client would prefer this.
    )
    variables = [f"a={SECRET}", SECRET, "shop", None]
    assert report(result) == [arguments, variables, variables]
    assert result.output.count("s3cret") == 4
    assert cluster.token not in result.output


def test_the_folder_is_shipped_without_secrets_environments_or_logs(cluster):
    shipped = ["data/prices.csv", "env/settings.py", "helper.py"]
    left = [".env", "deep/.env.local", "prod.env", ".git/config", "run.log", "ignored/a", "big.bin"]
    left += ["py311/pyvenv.cfg", "py311/lib/a.py", "tools/conda-meta/history"]
    write(dict.fromkeys(shipped + left, "x"))
    write(
        {
            ".gitignore": "ignored/\njob.py",
            ".rayignore": "*.bin",
            "job.py": """
                import json, pathlib
                files = [str(p) for p in pathlib.Path().rglob("*") if p.is_file()]
                assert pathlib.Path("results/empty").is_dir()
                print("REPORT", json.dumps(files))
            """,
        }
    )
    Path("results/empty").mkdir(parents=True)
    with closing(sqlite3.connect("catalog.db")) as database:
        database.execute("CREATE TABLE products (name)")
    with ab.open("shop.state", address="inline", initial={"card": "4111"}) as rt:
        rt.snapshot()
        result = submit(cluster.jobs_url, "job.py")
    assert set(report(result)) == {*shipped, ".gitignore", ".rayignore", "job.py", "catalog.db"}
    assert "shop.state is not shipped" in result.stderr


def shipped_from(folder):
    with chdir(folder):
        return {path.as_posix() for path in paths_to_ship(Path("job.py"))} - {"job.py"}


@pytest.mark.parametrize("worktree", [False, True])
def test_the_ignore_files_of_the_repository_count_in_a_subfolder(worktree):
    write({".gitignore": "*.py", "main/.git/info/exclude": "notes.txt"})
    write({"main/.git/worktrees/tree/commondir": "../..\n"})
    write({"tree/.git": "gitdir: ../main/.git/worktrees/tree\n"})
    root = "tree" if worktree else "main"
    shipped = ["helper.py", "prices.csv", "data/top.txt"]
    left = ["notes.txt", "secrets.json", "top.txt", "other.csv", "data/other.csv", "data/keys/a"]
    write({f"{root}/apps/shop/{name}": "x" for name in shipped + left})
    write(
        {
            f"{root}/.gitignore": "secrets.json\n*.csv\nkeys/\n/helper.py",
            f"{root}/apps/.gitignore": "/shop/top.txt",
            f"{root}/apps/shop/.gitignore": "!prices.csv\n!data/",
        }
    )
    assert shipped_from(f"{root}/apps/shop") == {*shipped, ".gitignore"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", [".gitignore", ".rayignore"])
def test_an_ignore_file_from_windows_reads_like_any_other(name, encoding):
    write({"secrets.json": "x", "clé": "x"})
    Path(name).write_text("secrets.json\r\nclé\r\n", encoding)
    assert shipped_from(".") == {name}


def test_a_folder_that_is_itself_ignored_is_never_emptied_in_silence(capsys):
    write({".git/HEAD": "", ".gitignore": "scratch/\nsecrets.json\nbuild/*"})
    write(dict.fromkeys(["scratch/helper.py", "scratch/secrets.json", "build/helper.py"], "x"))
    assert shipped_from("scratch") == {"helper.py"}
    assert not capsys.readouterr().err
    assert not shipped_from("build")
    assert "Only job.py is shipped" in capsys.readouterr().err


@pytest.fixture(scope="module")
def bare_cluster(tmp_path_factory):
    """Has only Ray, and another version of Anabranch that must never be imported."""
    other = tmp_path_factory.mktemp("other-version")
    for package in ("anabranch", "anabranch_actors"):
        write({other / package / "__init__.py": "raise ImportError('the other version')"})
    write({other / "anabranch-0.0.1.dist-info/METADATA": "Name: anabranch\nVersion: 0.0.1\n"})
    serve = """
        import sys, ray  # Ray brings its own psutil.
        from tests.services.cluster import start_cluster
        with start_cluster(jobs=True, num_cpus=2) as cluster:
            print("READY", cluster.jobs_url, cluster.token, flush=True)
            sys.stdin.read()
    """
    settings = {"PYTHONPATH": str(other), "PIP_NO_INDEX": "1", "RUNTIME_ENV_RETRY_TIMES": "1"}
    with subprocess.Popen(
        [installed("bare-ray/bin/python"), "-c", dedent(serve)],
        cwd=CHECKOUT,
        env=os.environ | settings,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as server:
        yield next(line for line in server.stdout if line.startswith("READY")).split()[1:]
        server.communicate()


def test_a_cluster_gets_what_it_lacks_from_shipped_wheels(bare_cluster):
    url, token = bare_cluster
    big = shutil.ignore_patterns("ray-*", "grpcio-*", "py_spy-*")
    shutil.copytree(installed("wheels"), "wheels", ignore=big)
    with ZipFile("wheels/greeting-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("greeting.py", "WORD = 'hello'")
        about = "greeting-1.dist-info"
        wheel.writestr(f"{about}/METADATA", "Metadata-Version: 2.1\nName: greeting\nVersion: 1\n")
        wheel.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{about}/RECORD", "")
    write(
        {
            "needs/all.txt": """
                --no-index
                --find-links ${RAY_RUNTIME_ENV_CREATE_WORKING_DIR}/wheels
                anabranch @ file:///only/on/the/laptop
                -r more.txt  # beside this file
            """,
            "needs/more.txt": "greeting==1",
            "job.py": """
                import json, anabranch as ab
                def greet(b):
                    import greeting
                    b["word"] = greeting.WORD
                with ab.open() as rt:
                    rt.run(greet)
                    print("REPORT", json.dumps(dict(rt.snapshot())))
            """,
        }
    )
    result = submit(url, "--requirements", "needs/all.txt", "job.py", RAY_AUTH_TOKEN=token)
    assert report(result) == {"word": "hello"}
    [lacks] = [line for line in result.stderr.splitlines() if line.startswith("The cluster lacks")]
    assert "msgspec" in lacks
    assert "pydantic" not in lacks


def test_a_failed_install_names_the_package_and_no_secret(bare_cluster):
    url, token = bare_cluster
    write({"needs.txt": "no-such-package"})
    options = ["--requirements", "needs.txt", "--env", f"KEY={SECRET}"]
    result = submit(url, *options, "job.py", RAY_AUTH_TOKEN=token)
    assert result.returncode == 1
    assert "Installing its requirements" in result.stderr
    assert "No matching distribution found for no-such-package" in result.stderr
    assert "Traceback" not in result.output
    assert "s3cret" not in result.output


@pytest.fixture
def submit_to(monkeypatch):
    """Submits to a stand-in for a cluster with these versions, and gives the job if it starts."""

    def run(*options, python="3.11.0", **versions):
        packages = {each.name: each.version for each in metadata.distributions()} | versions
        jobs = []
        monkeypatch.setattr(JobServer, "__init__", lambda self, url: setattr(self, "address", url))
        monkeypatch.setattr(JobServer, "software", lambda _: Software("python", python, packages))
        monkeypatch.setattr(JobServer, "start", lambda _, job: jobs.append(job))
        arguments = ["submit", "--address=stand-in", "--no-wait", *options, "job.py"]
        return CliRunner().invoke(main, arguments).output, jobs

    return run


@pytest.mark.parametrize(
    ("versions", "message"),
    [({"ray": "2.40.0"}, "runs Ray 2.40.0"), ({"python": "3.10.4"}, "runs Python 3.10.4")],
)
def test_a_cluster_that_cannot_run_anabranch_is_refused(submit_to, versions, message):
    output, jobs = submit_to(**versions)
    assert message in output
    assert not jobs


def test_only_what_is_too_old_is_installed_and_an_extra_only_if_asked_for(submit_to):
    write({"needs.txt": "Anabranch[postgres]\nanabranch-tools"})
    _, [plain] = submit_to(msgspec="0.1", psycopg="2.0")
    _, [extra] = submit_to("--requirements=needs.txt", psycopg="2.0")
    assert [need.partition(">")[0] for need in plain.requirements] == ["msgspec"]
    assert [need.partition(">")[0] for need in extra.requirements] == [
        "anabranch-tools",
        "psycopg[binary]",
    ]


def test_requirements_may_be_utf_16_and_another_encoding_is_named(submit_to):
    Path("needs.txt").write_text("# café\r\ngreeting\\\r\n==1\r\n", "utf-16")
    _, [job] = submit_to("--requirements=needs.txt")
    assert job.requirements == ["greeting ==1"]
    Path("needs.txt").write_text("# café\ngreeting", "latin-1")
    assert "needs.txt is neither UTF-8" in submit_to("--requirements=needs.txt")[0]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_token_file_with_a_byte_order_mark_is_named(cluster, encoding, monkeypatch):
    monkeypatch.delenv("RAY_AUTH_TOKEN")
    Path("../token").write_text(cluster.token, encoding)
    message = refusal(cluster.jobs_url, "job.py", RAY_AUTH_TOKEN_PATH="../token")
    assert "byte order mark" in message
    assert cluster.token not in message


@pytest.mark.parametrize("token", ["wrong-token", ""])
def test_a_wrong_or_missing_token_is_named(cluster, token):
    message = refusal(cluster.jobs_url, "job.py", RAY_AUTH_TOKEN=token)
    assert "RAY_AUTH_TOKEN" in message
    assert "wrong-token" not in message


def test_an_address_that_is_not_a_jobs_server_is_named(cluster):
    def check(address):
        message = refusal(f"http://me:s3cret@{address}", "job.py")
        assert f"no Ray Jobs server answers at http://{address}" in message
        assert "s3cret" not in message

    check(cluster.address)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        check(address)
    check(address)
    write({"api/version": "<html>"})
    with HTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler) as stranger:
        threading.Thread(target=stranger.handle_request, daemon=True).start()
        check(f"127.0.0.1:{stranger.server_port}")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.py"], "'missing.py' does not exist"),
        (["../outside.py"], "is outside it"),
        (["--env", "s3cret", "job.py"], "--env number 1 is neither"),
        (["--requirements", "loop.txt", "job.py"], "includes itself"),
        (["--requirements", "broken.txt", "job.py"], "gone.txt"),
        (["job.py"], "must be that of Ray's dashboard"),
    ],
)
def test_a_mistake_is_refused_before_any_cluster_is_asked(arguments, message):
    write({"../outside.py": "", "loop.txt": "-r loop.txt", "broken.txt": "-r gone.txt"})
    output = refusal("ray://127.0.0.1:1", *arguments)
    assert message in output
    assert "s3cret" not in output


def test_a_folder_past_the_limit_is_refused_with_its_largest_file():
    with open("weights.bin", "wb") as file:
        file.truncate(FOLDER_BYTES_MAX + 1)
    assert "such as 'weights.bin'" in refusal("ray://127.0.0.1:1", "job.py")
