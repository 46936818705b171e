"""The manifests and the Dockerfile. No pod runs and no image is built."""

import json
import os
import re
import secrets
import shlex
import shutil
import socket
import subprocess
import sys
import time
import tomllib
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import urlsplit
from zipfile import ZipFile

import pytest
import yaml
from packaging.requirements import Requirement

import anabranch as ab
from tests.services.cluster import start_cluster
from tests.services.postgres import PostgresServer
from tests.services.programs import CHECKOUT, installed, program

CRDS = Path(os.environ.get("KUBERAY_CRDS", CHECKOUT.parent / "shared/kuberay-crds"))
PROJECT = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
NAMESPACE = "anabranch"
OPERATOR = {"app.kubernetes.io/component": "kuberay-operator"}


class Manifests:
    def __init__(self):
        text = subprocess.check_output([program("kubectl"), "kustomize", CHECKOUT / "k8s"])
        self.objects = list(yaml.safe_load_all(text))
        [self.cluster], [self.job] = self.all("RayCluster"), self.all("RayJob")
        [postgres], [jaeger] = self.all("StatefulSet"), self.all("Deployment")
        [workers] = self.cluster["spec"]["workerGroupSpecs"]
        self.claims = postgres["spec"]["volumeClaimTemplates"]
        self.pods = {
            "head": self.cluster["spec"]["headGroupSpec"]["template"],
            "worker": workers["template"],
            "submitter": self.job["spec"]["submitterPodTemplate"],
            "postgres": postgres["spec"]["template"],
            "jaeger": jaeger["spec"]["template"],
        }

    def all(self, kind):
        return [each for each in self.objects if each["kind"] == kind]

    def named(self, kind, name):
        [found] = [each for each in self.all(kind) if each["metadata"]["name"] == name]
        return found

    def labels(self, pod):
        return self.pods[pod]["metadata"]["labels"]

    def main(self, pod):
        return self.pods[pod]["spec"]["containers"][0]

    def containers(self):
        for pod in self.pods.values():
            yield from pod["spec"].get("initContainers", []) + pod["spec"]["containers"]

    def environment(self, container):
        """A variable from a Secret is given as the reference to it."""
        variables = {}
        for source in container.get("envFrom", []):
            variables |= self.named("ConfigMap", source["configMapRef"]["name"])["data"]
        for each in container.get("env", []):
            variables[each["name"]] = each.get("value") or each["valueFrom"]["secretKeyRef"]
        return variables

    def port(self, pod, name):
        return {port["name"]: port["containerPort"] for port in self.main(pod)["ports"]}[name]

    def behind(self, service_name, port):
        """The pod and the port that a service leads to."""
        service = self.named("Service", service_name)["spec"]
        [pod] = [p for p in self.pods if service["selector"].items() <= self.labels(p).items()]
        [target] = [each["targetPort"] for each in service["ports"] if each["port"] == port]
        return pod, self.port(pod, target)

    def admits(self, labels, pod, port, *, same_namespace=True):
        def selects(selector, labels):
            return selector.get("matchLabels", {}).items() <= labels.items()

        policies = [
            policy["spec"]
            for policy in self.all("NetworkPolicy")
            if selects(policy["spec"]["podSelector"], self.labels(pod))
        ]
        return not policies or any(
            (same_namespace or peer.get("namespaceSelector") == {})
            and selects(peer["podSelector"], labels)
            and ("ports" not in rule or {"port": port} in rule["ports"])
            for policy in policies
            for rule in policy.get("ingress", [])
            for peer in rule["from"]
        )


@pytest.fixture(scope="module")
def manifests():
    return Manifests()


def dockerfile(instruction):
    text = (CHECKOUT / "Dockerfile").read_text().replace("\\\n", " ")
    return [shlex.split(rest) for rest in re.findall(rf"^{instruction} (.*)", text, re.MULTILINE)]


@pytest.fixture(scope="module")
def image_files(tmp_path_factory):
    """A folder that holds what the Dockerfile copies, where it copies it."""
    root = tmp_path_factory.mktemp("image")
    admitted = re.findall(r"^!(.*)", (CHECKOUT / ".dockerignore").read_text(), re.MULTILINE)
    for *sources, target in dockerfile("COPY"):
        folder = root / target.lstrip("/")
        folder.mkdir(parents=True, exist_ok=True)
        for source in sources:
            assert source in admitted
            if (CHECKOUT / source).is_dir():
                shutil.copytree(CHECKOUT / source, folder, dirs_exist_ok=True)
            else:
                shutil.copy(CHECKOUT / source, folder)
    return root


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    """Talks to a real API server that has KubeRay's schemas and the kustomization applied."""
    assert CRDS.is_dir(), "set KUBERAY_CRDS to a folder with KubeRay's RayCluster and RayJob CRDs"
    folder = tmp_path_factory.mktemp("kubernetes")
    token, port = secrets.token_hex(), free_port()
    etcd, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    key = folder / "accounts.key"
    subprocess.run([program("openssl"), "genrsa", "-out", key, "2048"], check=True)
    (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    (folder / "kubeconfig").touch()

    def run(*arguments, stdin=None):
        connection = [
            f"--kubeconfig={folder}/kubeconfig",
            f"--cache-dir={folder}/cache",
            f"--server=https://127.0.0.1:{port}",
            f"--certificate-authority={folder}/apiserver.crt",
            f"--token={token}",
            f"--namespace={NAMESPACE}",
        ]
        command = [program("kubectl"), *connection, *arguments]
        return subprocess.run(command, input=stdin, capture_output=True, text=True)

    def run_when_ready(*arguments):
        deadline = time.monotonic() + 60
        while (result := run(*arguments)).returncode:
            assert time.monotonic() < deadline, result.stderr
            time.sleep(0.25)

    servers = {
        "etcd": [
            f"--data-dir={folder}/etcd",
            f"--listen-client-urls={etcd}",
            f"--advertise-client-urls={etcd}",
            f"--listen-peer-urls={peers}",
        ],
        "kube-apiserver": [
            f"--etcd-servers={etcd}",
            f"--cert-dir={folder}",
            f"--secure-port={port}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            f"--token-auth-file={folder}/tokens.csv",
            "--service-account-issuer=test",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
        ],
    }
    with ExitStack() as stack:
        for name, options in servers.items():
            log = stack.enter_context((folder / f"{name}.log").open("w"))
            server = stack.enter_context(subprocess.Popen([program(name), *options], stderr=log))
            stack.callback(server.kill)
        run_when_ready("get", "--raw", "/readyz")
        run_when_ready("apply", "--server-side", "-f", CRDS)
        run_when_ready("get", "rayclusters,rayjobs")
        applied = run("apply", "--validate=strict", "--warnings-as-errors", "-k", CHECKOUT / "k8s")
        assert applied.returncode == 0, applied.stderr
        run_when_ready("create", "serviceaccount", "default")  # A controller's job, elsewhere.
        yield run


def try_creating(kubectl, resource):
    return kubectl("create", "--dry-run=server", "-f", "-", stdin=json.dumps(resource))


def as_pod(manifests, name):
    spec = json.loads(json.dumps(manifests.pods[name]["spec"]))
    if name == "postgres":
        claims = [claim["metadata"]["name"] for claim in manifests.claims]
        spec["volumes"] = [{"name": c, "persistentVolumeClaim": {"claimName": c}} for c in claims]
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}


def test_the_api_server_stores_every_object(kubectl, manifests):
    stored = json.loads(kubectl("get", "-k", CHECKOUT / "k8s", "--output=json").stdout)["items"]
    assert [each["kind"] for each in stored] == [each["kind"] for each in manifests.objects]
    [cluster] = [each for each in stored if each["kind"] == "RayCluster"]
    assert cluster["spec"]["authOptions"]["mode"] == "token"


def test_the_api_server_refuses_a_field_that_kuberay_does_not_know(kubectl, manifests):
    job = manifests.job | {"metadata": {"name": "other"}}
    refused = try_creating(kubectl, job | {"spec": job["spec"] | {"entryPoint": "python"}})
    assert 'unknown field "spec.entryPoint"' in refused.stderr


@pytest.mark.parametrize("name", ["head", "worker", "submitter", "postgres", "jaeger"])
def test_each_template_makes_a_pod_that_the_namespace_admits(kubectl, manifests, name):
    """KubeRay's schemas pass a mount with no volume, or a root container. A Pod's rules do not."""
    created = try_creating(kubectl, as_pod(manifests, name))
    assert created.returncode == 0, created.stderr


def test_the_namespace_refuses_a_pod_that_runs_as_root(kubectl, manifests):
    pod = as_pod(manifests, "worker")
    pod["spec"]["securityContext"]["runAsUser"] = 0
    assert "violates PodSecurity" in try_creating(kubectl, pod).stderr


def test_every_container_requests_resources_and_pins_its_image(manifests):
    for container in manifests.containers():
        assert container["resources"]["requests"].keys() == {"cpu", "memory"}
        assert re.search(r":\d", container["image"])


def test_ray_pods_run_the_dockerfiles_image_as_its_user(manifests):
    [[user]] = dockerfile("USER")
    for pod in ("head", "worker", "submitter"):
        assert manifests.main(pod)["image"] == f"anabranch:{PROJECT['version']}"
        assert manifests.pods[pod]["spec"]["securityContext"]["runAsUser"] == int(user)


def test_the_dockerfile_copies_all_that_its_install_needs(image_files, tmp_path):
    [command] = dockerfile("RUN")
    [(source, extras)] = re.findall(r"/(\S+)\[(\S+)\]", " ".join(command))
    assert {"jobs", "postgres"} <= set(extras.split(",")) <= PROJECT["optional-dependencies"].keys()
    pip = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--no-index"]
    options = [f"--find-links={installed('wheels')}", f"--wheel-dir={tmp_path}"]
    subprocess.run([*pip, *options, image_files / source], check=True)
    [wheel] = tmp_path.glob("*.whl")
    assert {"anabranch/py.typed", "anabranch_actors/jobs.py"} <= set(ZipFile(wheel).namelist())


def test_the_cluster_is_consistent_and_the_job_selects_it(manifests):
    spec = manifests.cluster["spec"]
    [ray] = [need for need in map(Requirement, PROJECT["dependencies"]) if need.name == "ray"]
    assert spec["rayVersion"] in ray.specifier
    [workers] = spec["workerGroupSpecs"]
    assert 1 <= workers["minReplicas"] <= workers["replicas"] <= workers["maxReplicas"]
    name = manifests.cluster["metadata"]["name"]
    assert manifests.job["spec"]["clusterSelector"] == {"ray.io/cluster": name}


def test_every_service_port_leads_to_a_port_of_its_pod(manifests):
    for service in manifests.all("Service"):
        name = service["metadata"]["name"]
        for port in service["spec"]["ports"]:
            assert manifests.behind(name, port["port"]) == (name, port["port"])


@pytest.mark.parametrize("pod", ["head", "worker"])
def test_ray_pods_can_reach_the_log_and_the_collector(manifests, pod):
    variables = manifests.environment(manifests.main(pod))
    for name, server in [("ANABRANCH_LOG", "postgres"), ("OTEL_EXPORTER_OTLP_ENDPOINT", "jaeger")]:
        url = urlsplit(variables[name])
        target, port = manifests.behind(url.hostname, url.port)
        assert target == server
        assert manifests.admits(manifests.labels(pod), target, port)

    log = urlsplit(variables["ANABRANCH_LOG"])
    postgres = manifests.environment(manifests.main("postgres"))
    assert (log.username, log.path) == (postgres["POSTGRES_USER"], f"/{postgres['POSTGRES_DB']}")
    assert variables["PGPASSWORD"] == postgres["POSTGRES_PASSWORD"]
    assert log.password is None


def test_the_password_is_in_a_secret_that_the_manual_has_you_make(manifests):
    assert not manifests.all("Secret")
    secret = manifests.environment(manifests.main("postgres"))["POSTGRES_PASSWORD"]
    command = f"create secret generic {secret['name']} --from-file={secret['key']}="
    assert command in (CHECKOUT / "docs/kubernetes.md").read_text()


def test_the_database_lives_on_its_volume(manifests):
    postgres = manifests.main("postgres")
    [mount], [claim] = postgres["volumeMounts"], manifests.claims
    assert mount["name"] == claim["metadata"]["name"]
    assert Path(manifests.environment(postgres)["PGDATA"]).parent == Path(mount["mountPath"])


def test_the_network_admits_ray_and_its_operator_and_nobody_else(manifests):
    dashboard, database = (
        manifests.port("head", "dashboard"),
        manifests.port("postgres", "postgres"),
    )
    assert manifests.admits(
        manifests.labels("worker"), "head", manifests.port("head", "gcs-server")
    )
    assert manifests.admits(manifests.labels("head"), "worker", 10002)
    assert manifests.admits(manifests.labels("submitter"), "head", dashboard)
    assert manifests.admits(manifests.labels("submitter"), "postgres", database)
    assert manifests.admits(OPERATOR, "head", dashboard, same_namespace=False)
    assert not manifests.admits(OPERATOR, "postgres", database, same_namespace=False)
    for pod in ("head", "postgres", "jaeger"):
        for port in (each["containerPort"] for each in manifests.main(pod)["ports"]):
            assert not manifests.admits({}, pod, port)
            assert not manifests.admits(manifests.labels("worker"), pod, port, same_namespace=False)


def test_the_rayjobs_entry_point_runs_on_a_cluster_and_a_rerun_doubles_nothing(
    manifests, image_files, monkeypatch
):
    python, script = shlex.split(manifests.job["spec"]["entrypoint"])
    script = image_files / script.lstrip("/")
    programs = Path(sys.executable).parent
    with PostgresServer() as postgres:
        log = postgres.url().replace(f":{postgres.password}", "")
        monkeypatch.setenv("ANABRANCH_LOG", log)
        monkeypatch.setenv("PGPASSWORD", postgres.password)
        monkeypatch.setenv("PATH", str(programs), prepend=os.pathsep)
        head_cpus = int(manifests.cluster["spec"]["headGroupSpec"]["rayStartParams"]["num-cpus"])
        with start_cluster(jobs=True, num_cpus=head_cpus) as cluster:
            cluster.add_node()
            cluster.add_node()
            submit = [programs / "ray", "job", "submit", "--"]
            monkeypatch.setenv("RAY_API_SERVER_ADDRESS", cluster.jobs_url)
            monkeypatch.setenv("RAY_ADDRESS", cluster.address)
            for command in ([*submit, python, script], [python, script]):
                job = subprocess.run(command, capture_output=True, text=True)
                assert job.returncode == 0, job.stdout + job.stderr
                assert "60 orders merged: 40 shipped, 0 units left" in job.stdout
        with ab.open(log, address="inline") as rt:
            assert len(rt.snapshot().scan("example/order/")) == 40
            assert rt.snapshot().revision == 1 + 40
