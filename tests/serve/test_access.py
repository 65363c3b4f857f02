"""Bearer tokens, from the command line to the routes."""

import json

import pytest
from typer.testing import CliRunner

import fulmen as fm
from fulmen.cli.app import app
from fulmen.platform.auth import create_token
from fulmen.platform.stores import Stores
from fulmen.serve.console.routes import data_routes
from fulmen.serve.middleware import TokenCache, refuse_open_host
from fulmen.serve.schemas import HTTPError
from tests.support.api import new_project, served
from tests.support.servers import wait_until

# An address for documentation, which no test binds or contacts.
PUBLIC = "192.0.2.1"
ROUTES = {
    ("POST", "/v1/features"): "read",
    ("POST", "/v1/features/batch"): "read",
    ("POST", "/v1/models/{name}/predict"): "read",
    ("GET", "/v1/plan"): "read",
    ("GET", "/v1/releases"): "read",
    ("GET", "/v1/features/{name}"): "read",
    ("GET", "/v1/models/{name}"): "read",
    ("GET", "/metrics"): "read",
    **{("GET", f"/v1/console/{part}"): "read" for part in ("catalog", "status", "form", "models/{name}")},
    **{("GET", f"/v1/console/{part}"): "read" for part in ("changes", "sources", "sources/{name}", "nodes/{name}")},
    **{("GET", f"/v1/console/features/{part}"): "read" for part in ("{name}", "{name}/values")},
    ("POST", "/v1/sources/{name}/rows"): "ingest",
    ("GET", "/v1/tokens"): "admin",
    ("DELETE", "/v1/tokens/{name}"): "admin",
}


def fulmen(project, *arguments):
    return CliRunner().invoke(app, ["--project", str(project.settings.root), *arguments], catch_exceptions=False)


def create(project, name, *options):
    return fulmen(project, "token", "create", name, *options).stdout.strip()


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def status(client, token=None):
    return client.get("/v1/plan", headers=token and bearer(token)).status_code


@pytest.fixture
def project(tmp_path_factory):
    return new_project(tmp_path_factory)


def test_each_route_needs_its_scope_and_no_token_is_kept_or_logged(project, capfd):
    tokens = {scope: create(project, f"{scope}-er", "--scope", scope) for scope in ("read", "ingest", "admin")}
    with served(project, access_log=True, json_logs=True) as client:
        paths = client.get("/openapi.json").json()["paths"]
        paths |= {route.path: route.methods for route in data_routes(client.replica).routes}
        assert {(method.upper(), path) for path in paths for method in paths[path]} == {*ROUTES, ("GET", "/healthz")}
        assert [client.get(path).status_code for path in ("/healthz", "/docs", "/nowhere")] == [200, 200, 401]
        for (method, path), needed in ROUTES.items():
            # The empty key ends an ingest early.
            def ask(headers):
                return client.request(method, path.format(name="x"), headers=headers | {"Idempotency-Key": ""})

            for wrong in ({}, bearer(tokens["admin"][:-1]), {"Authorization": tokens["admin"]}):
                refusal = ask(wrong)
                assert (refusal.status_code, refusal.headers["WWW-Authenticate"][:6]) == (401, "Bearer")
            for scope, token in tokens.items():
                is_allowed = scope in (needed, "admin")
                assert ask(bearer(token)).status_code in ((200, 400, 404, 422) if is_allowed else (403,)), (path, scope)
        mistaken = client.delete(f"/v1/tokens/{tokens['read']}", headers=bearer(tokens["admin"]))
        listed = client.get("/v1/tokens", headers=bearer(tokens["admin"]))
        assert [(token["name"], token["scopes"]) for token in listed.json()] == [
            (f"{scope}-er", [scope]) for scope in tokens
        ]
        assert client.delete("/v1/tokens/read-er", headers=bearer(tokens["admin"])).status_code == 204
        assert status(client, tokens["read"]) == 401
    log = capfd.readouterr().err
    records = [json.loads(line) for line in log.splitlines() if line.startswith("{")]
    assert ("read-er", "/v1/plan", 200) in [
        (record.get("token_name"), record["path"], record["status"]) for record in records
    ]
    stored = b"".join(path.read_bytes() for path in project.settings.data_dir.glob("registry.sqlite*"))
    for token in tokens.values():
        assert token not in log + mistaken.text + listed.text + fulmen(project, "token", "list").stdout
        assert token.encode() not in stored


def test_a_running_server_follows_the_tokens_and_the_last_revocation_opens_nothing(project):
    with served(project, host=PUBLIC, insecure=True) as client:
        assert status(client) == 200
        assert client.get("/v1/plan", headers={"Host": "shop.example"}).status_code == 200
        token = create(project, "ranker")
        wait_until(lambda: status(client) == 401)
        assert status(client, token) == 200
        fulmen(project, "token", "revoke", "ranker")
        wait_until(lambda: status(client, token) == 401)
        assert status(client) == 401
    registry, public = Stores(project.settings).registry, project.settings.model_copy(update={"host": PUBLIC})
    running = TokenCache(project.settings, registry)
    assert running.requires_token
    assert json.loads(fulmen(project, "token", "forget", "--json").stdout) == {"forgotten": 1}
    running.refresh()
    assert running.requires_token
    assert TokenCache(public, registry).requires_token
    assert not TokenCache(project.settings, registry).requires_token


def test_an_open_server_answers_only_to_the_names_of_loopback(project):
    def status_as(host, path="/v1/plan", **headers):
        return client.get(path, headers={"Host": host, **headers}).status_code

    with served(project) as client:
        assert {status_as(host) for host in ("localhost", "LocalHost:80", "127.0.0.2:8000", "[::1]:80", "[::1]")} == {
            200
        }
        assert {status_as(host) for host in ("shop.example:8000", "localhost.example", "127.0.0.1.example")} == {403}
        assert status_as("shop.example", "/healthz") == 200
        token = create(project, "ranker")
        wait_until(lambda: status_as("shop.example", Authorization=f"Bearer {token}") == 200)


def test_serve_refuses_a_public_host_without_a_live_token(project):
    def allows(**settings):
        try:
            refuse_open_host(project.settings.model_copy(update=settings))
        except fm.InputError:
            return False
        return True

    with pytest.raises(fm.InputError, match=r"fulmen token create.*--insecure"):
        fulmen(project, "serve", "--no-ray", "--host", PUBLIC)
    assert all(allows(host=host) for host in ("127.0.0.2", "::1", "localhost"))
    assert not any(allows(host=host) for host in ("0.0.0.0", "::", "0", "localhost.example"))
    assert allows(host=PUBLIC, insecure=True)
    create(project, "ranker")
    assert allows(host=PUBLIC)
    fulmen(project, "token", "revoke", "ranker")
    assert not allows(host=PUBLIC)


def test_a_hash_in_the_settings_is_a_token(project, monkeypatch):
    made = json.loads(create(project, "feeder", "--scope", "ingest,read", "--for-settings", "--json"))
    assert json.loads(fulmen(project, "token", "list", "--json").stdout) == {"tokens": []}
    monkeypatch.setenv("FULMEN_TOKEN_HASHES", made["setting"])
    monkeypatch.setenv("FULMEN_TOKEN", made["token"])
    settings = fm.Project(project.settings.root).settings
    cache, header = TokenCache(settings, Stores(settings).registry), f"bearer {made['token']}".encode()
    assert cache.requires_token
    assert cache.authorize(header, "ingest") == "feeder"
    with pytest.raises(HTTPError, match="lacks the admin scope"):
        cache.authorize(header, "admin")
    with pytest.raises(fm.InputError, match="token_hashes"):
        fulmen(project, "token", "revoke", "feeder")


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["create", "ranker"], "already"),
        (["create", "a:b"], "letters"),
        (["create", "new", "--scope", "raed"], 'Did you mean "read"'),
        (["revoke", "rankr"], 'Did you mean "ranker"'),
    ],
)
def test_a_wrong_command_names_the_cause(project, arguments, named):
    create(project, "ranker")
    with pytest.raises(fm.FulmenError, match=named):
        fulmen(project, "token", *arguments)


def test_tokens_outlast_a_registry_whose_file_is_gone(project):
    header = f"Bearer {create(project, 'ranker')}".encode()
    cache = TokenCache(project.settings, Stores(project.settings).registry)
    (project.settings.data_dir / "registry.sqlite").unlink()
    cache.refresh()
    assert cache.authorize(header, "read") == "ranker"


def test_tokens_reach_a_replica_through_postgresql_and_outlast_it(make_project, postgres_server):
    settings = make_project("").settings.model_copy(update={"registry_url": postgres_server.new_url()})
    header = f"Bearer {create_token(Stores(settings).registry, settings, 'ranker', ['read'])}".encode()
    cache = TokenCache(settings, Stores(settings).registry)
    with postgres_server.stopped():
        with pytest.raises(fm.StorageError):
            cache.refresh()
        assert cache.authorize(header, "read") == "ranker"
