"""What can be checked of configs/cluster without a cloud or Kubernetes, and the settings that they rest on."""

import ipaddress
import json
import os
import pkgutil
import re
import shlex
import tomllib
from importlib.metadata import distribution, version
from pathlib import Path

import jsonschema
import pytest
import yaml
from typer.main import get_command

import fulmen as fm
from fulmen.cli.app import app
from fulmen.platform.settings import load_settings

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")

CONFIGS = Path(__file__).parents[2] / "configs" / "cluster"
SHARED = {"registry_url": "postgresql://127.0.0.1/x", "log_url": "s3://x/log", "online_url": "redis://127.0.0.1"}


def read(name):
    return yaml.safe_load((CONFIGS / name).read_text())


def build(args):
    """Found as Serve finds it, and only here, so that collecting the tests does not import Ray."""
    return pkgutil.resolve_name(read("serve.yaml")["applications"][0]["import_path"])(args)


@pytest.fixture
def node(tmp_path, monkeypatch):
    """A node's working folder, which holds no project."""
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("FULMEN_")]:
        monkeypatch.delenv(name)
    return tmp_path


def test_the_serve_config_fits_rays_schema_and_is_the_one_in_the_ray_service(node):
    from ray.serve.schema import ServeDeploySchema

    config = read("serve.yaml")
    (application,) = ServeDeploySchema.model_validate(config).applications
    assert load_settings(node, application.args).replica_range == (2, 16)
    assert yaml.safe_load(read("ray-service.yaml")["spec"]["serveConfigV2"]) == config


def test_the_clusters_have_room_for_the_most_replicas(node):
    most = load_settings(node, read("serve.yaml")["applications"][0]["args"]).replica_range[1]
    (group,) = read("ray-service.yaml")["spec"]["rayClusterConfig"]["workerGroupSpecs"]
    assert group["maxReplicas"] * int(group["rayStartParams"]["num-cpus"]) >= most
    worker = read("autoscaler.yaml")["available_node_types"]["worker"]
    assert worker["max_workers"] * worker["resources"]["CPU"] >= most


def test_the_autoscaler_config_fits_rays_schema():
    schema = json.loads(distribution("ray").locate_file("ray/autoscaler/ray-schema.json").read_text())
    assert list(jsonschema.Draft7Validator(schema).iter_errors(read("autoscaler.yaml"))) == []


def test_every_machine_can_reach_the_log_and_be_reached_on_the_http_port():
    config = read("autoscaler.yaml")
    profiles = [kind["node_config"]["IamInstanceProfile"]["Name"] for kind in config["available_node_types"].values()]
    assert profiles == ["fulmen-head", "fulmen-worker"]
    (rule,) = config["provider"]["security_group"]["IpPermissions"]
    assert rule["FromPort"] == rule["ToPort"] == read("serve.yaml")["http_options"]["port"]
    assert all(ipaddress.ip_network(block["CidrIp"]).is_private for block in rule["IpRanges"])


def test_the_image_names_its_users_home_for_ray_up():
    text = (CONFIGS / "Dockerfile").read_text()
    (user,) = re.findall(r"useradd --create-home --uid 1000 (\w+)", text)
    assert re.findall(r"^ENV HOME=(.+)$", text, re.MULTILINE) == [f"/home/{user}"]


def test_the_manifests_name_this_fulmen_and_this_ray():
    for file in CONFIGS.iterdir():
        text = file.read_text() if file.is_file() else ""
        assert set(re.findall(r"fulmen:(\d\S+)", text)) <= {version("fulmen")}
        assert set(re.findall(r"rayVersion: (\d+\.\d+)", text)) <= {version("ray").rpartition(".")[0]}


def test_the_ray_job_runs_a_command_that_exists():
    program, name, *arguments = shlex.split(read("ray-job.yaml")["spec"]["entrypoint"])
    parsed = get_command(app).commands[name].make_context(name, arguments).params
    assert (program, parsed["model"]) == ("fulmen", "ranker")


def test_the_image_is_built_from_files_that_exist():
    copies = re.findall(r"^COPY (.+) \S+$", (CONFIGS / "Dockerfile").read_text(), re.MULTILINE)
    sources = " ".join(copies).split()
    assert "pyproject.toml" in sources
    assert [source for source in sources if not (CONFIGS.parents[1] / source).exists()] == []


@pytest.mark.parametrize("missing", SHARED)
def test_the_builder_refuses_an_embedded_store_and_names_its_setting(node, missing):
    with pytest.raises(fm.InputError) as refusal:
        build({name: url for name, url in SHARED.items() if name != missing})
    assert [name for name in SHARED if name in str(refusal.value)] == [missing]


def test_the_builder_refuses_to_serve_without_a_token(node, postgres_url):
    with pytest.raises(fm.InputError, match="has no token"):
        build(SHARED | {"registry_url": postgres_url})


def test_the_builder_names_a_misspelt_setting(node):
    with pytest.raises(fm.InputError, match='Did you mean "replicas"'):
        build({"replica": 2})


@pytest.mark.parametrize(("given", "bounds"), [(3, (3, 3)), ("3", (3, 3)), ("2:8", (2, 8)), ([2, 8], (2, 8))])
def test_replicas_are_a_number_or_a_range(node, given, bounds):
    settings = load_settings(node, {"replicas": given})
    assert settings.replica_range == bounds
    assert type(settings)(**json.loads(settings.model_dump_json())) == settings


@pytest.mark.parametrize("given", [0, "0:2", "3:2", "1:2:3", "2:", "-1", 1.5, "many", "²"])
def test_other_replicas_are_refused(node, given):
    with pytest.raises(fm.InputError, match="replicas cannot be"):
        load_settings(node, {"replicas": given})


def test_a_url_for_the_ray_address_is_pointed_to_the_other_setting(node):
    with pytest.raises(fm.InputError, match="set ray_dashboard_url"):
        load_settings(node, {"ray_address": "http://127.0.0.1:8265"})


def test_a_dashboard_needs_shared_stores(make_project, monkeypatch):
    monkeypatch.setenv("FULMEN_RAY_DASHBOARD_URL", "http://127.0.0.1:1")
    with pytest.raises(fm.InputError, match="set registry_url"):
        make_project("").release()


def test_the_image_gets_every_file_that_the_package_is_built_from():
    project = tomllib.loads((CONFIGS.parents[1] / "pyproject.toml").read_text())["project"]
    lines = (CONFIGS / "Dockerfile").read_text().splitlines()
    copied = {word for line in lines if line.startswith("COPY ") for word in line.split()[1:-1]}
    assert {project["readme"], *project["license-files"]} <= copied
