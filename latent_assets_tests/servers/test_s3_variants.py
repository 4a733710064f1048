"""Some buckets and servers differ from the plain S3. moto plays each, behind a filter."""

import io
import os
import secrets
import socket
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from latent_assets.errors import RemoteError, StoreError
from latent_assets.remote import s3
from latent_assets.store import Lease, Ledger
from latent_assets_tests.cli.calling import invoke
from latent_assets_tests.views import same, view

pytestmark = pytest.mark.servers


def refusal(status, code):
    from werkzeug import Response

    return Response(f"<Error><Code>{code}</Code></Error>", status)


class Server:
    """`filter` takes a request and a function that asks moto, and returns the response."""

    def __init__(self):
        from moto.server import create_backend_app

        self.moto = create_backend_app("s3")
        self.filter = lambda request, ask_moto: ask_moto()
        self.bucket = f"bucket-{secrets.token_hex(4)}"
        self.url = f"s3://{self.bucket}"

    def __call__(self, environ, start_response):
        from werkzeug import Request, Response

        request = Request(environ)
        environ["wsgi.input"] = io.BytesIO(request.get_data())
        response = self.filter(request, lambda: Response.from_app(self.moto, environ))
        return response(environ, start_response)


@pytest.fixture
def aws_environment(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in {
        "AWS_ACCESS_KEY_ID": "dummy-access-key",
        "AWS_SECRET_ACCESS_KEY": "dummy-secret-key",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": str(tmp_path / "aws-config"),
        "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "aws-credentials"),
    }.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(s3, "_clients", {})


@pytest.fixture
def server(aws_environment, monkeypatch, project):
    """The server's bucket holds the project's images, which anyone may read."""
    import boto3
    from werkzeug.serving import make_server

    with make_server("127.0.0.1", 0, application := Server(), threaded=True) as http:
        threading.Thread(target=http.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{http.server_port}")
        client, bucket = boto3.Session().client("s3"), application.bucket
        client.create_bucket(Bucket=bucket, ACL="public-read")
        for name, data in project.files.items():
            client.put_object(Bucket=bucket, Key=f"images/{name}", Body=data, ACL="public-read")
        yield application
        http.shutdown()


class NewTagForEachWrite:
    """As in a directory bucket, or under SSE-KMS, an ETag is no digest of the content."""

    def __init__(self):
        self.tags, self.unmet_conditions, self.answers_to_lose = {}, 0, 0
        self.writing = threading.Lock()

    def __call__(self, request, ask_moto):
        with self.writing:
            wanted = request.environ.pop("HTTP_IF_MATCH", None)
            if wanted and wanted != self.tags.get(request.path):
                self.unmet_conditions += 1
                return refusal(412, "PreconditionFailed")
            response = ask_moto()
            if request.method == "PUT" and response.status_code == 200:
                self.tags[request.path] = f'"{secrets.token_hex(16)}"'
            if request.path in self.tags:
                response.headers["ETag"] = self.tags[request.path]
            if wanted and self.answers_to_lose:
                self.answers_to_lose -= 1
                return refusal(500, "InternalError")
            return response


def test_a_lease_is_renewed_although_the_answer_to_a_renewal_is_lost(server):
    server.filter = bucket = NewTagForEachWrite()
    files = Ledger(f"{server.url}/store").files
    with Lease(files, "writer") as lease:
        bucket.answers_to_lose = 1
        lease.renew()
        assert bucket.unmet_conditions == 1
        files.remove(*files.children(""))
        with pytest.raises(StoreError, match="taken for dead"):
            lease.renew()
        assert files.children("") == []


def test_the_heartbeat_and_the_commits_do_not_undo_each_others_renewals(server):
    server.filter = bucket = NewTagForEachWrite()
    with (
        Lease(Ledger(f"{server.url}/store").files, "writer") as lease,
        ThreadPoolExecutor(4) as pool,
    ):
        list(pool.map(Lease.renew, [lease] * 12))
    assert bucket.unmet_conditions == 0


def test_a_renewal_that_conflicts_with_the_removal_of_the_lease_fails(server):
    files = Ledger(f"{server.url}/store").files

    def remove_first(request, ask_moto):
        if "If-Match" not in request.headers:
            return ask_moto()
        files.remove(*files.children(""))
        return refusal(409, "ConditionalRequestConflict")

    with Lease(files, "writer") as lease:
        server.filter = remove_first
        with pytest.raises(StoreError, match="taken for dead"):
            lease.renew()


@pytest.fixture
def serve_with_tls(aws_environment, monkeypatch, tmp_path):
    """The function's server sends `content`, but spoils a TLS record in its first few answers."""
    from werkzeug.serving import make_ssl_devcert

    certificate, key = make_ssl_devcert(str(tmp_path / "tls"), host="localhost")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)

    def answer(listener, content, spoilt, whole):
        for is_spoilt in [True] * spoilt + [False] * whole:
            with context.wrap_socket(listener.accept()[0], server_side=True) as connection:
                connection.recv(2**16)
                head = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % len(content)
                connection.sendall(head + (content[:10] if is_spoilt else content))
                if is_spoilt:
                    os.write(connection.fileno(), b"\x17\x03\x03\x00\x20" + bytes(32))

    with ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"https://localhost:{listener.getsockname()[1]}")
        monkeypatch.setenv("AWS_CA_BUNDLE", certificate)
        yield lambda content, spoilt, whole: threading.Thread(
            target=answer, args=[listener, content, spoilt, whole], daemon=True
        ).start()


def test_a_body_that_tls_breaks_off_is_read_again(serve_with_tls):
    serve_with_tls(content := bytes(range(200)), spoilt=2, whole=1)
    assert s3.read("s3://bucket/object") == content


def test_a_body_that_tls_always_breaks_off_is_blamed_on_the_network(serve_with_tls):
    serve_with_tls(bytes(200), spoilt=3, whole=0)
    with pytest.raises(RemoteError, match=r"\(SSLError\)\. Check the network"):
        s3.read("s3://bucket/object")


@pytest.mark.parametrize("has_stale_credentials", [False, True])
def test_a_public_bucket_is_read_unsigned(project, server, monkeypatch, has_stale_credentials):
    def only_unsigned_reads(request, ask_moto):
        if "Authorization" in request.headers:
            return refusal(403, "InvalidAccessKeyId")
        return refusal(403, "AccessDenied") if request.method == "PUT" else ask_moto()

    server.filter = only_unsigned_reads
    if has_stale_credentials:
        monkeypatch.setenv("AWS_NO_SIGN_REQUEST", "YES")
    else:
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
        monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    project.run(store="disk.zarr")
    assert project.run(source=f"{server.url}/images") == (10, 0)
    assert same(view(project.store), view(project.folder / "disk.zarr"))
    result = invoke("run", project.recipe_file(store=f"{server.url}/store"))
    assert "The request was unsigned, since there are no credentials" in result.stderr


def without_checksums(request, ask_moto):
    has_checksum = any("checksum" in name.lower() for name, _ in request.headers)
    return refusal(400, "InvalidArgument") if has_checksum else ask_moto()


def listing_only_below_out(request, ask_moto):
    """S3 hides that an object is missing from whoever may not list the whole bucket."""
    if "list-type" in request.args and not request.args["prefix"].startswith("out/"):
        return refusal(403, "AccessDenied")
    response = ask_moto()
    return refusal(403, "AccessDenied") if response.status_code == 404 else response


@pytest.mark.parametrize(
    "variant", [without_checksums, listing_only_below_out], ids=lambda variant: variant.__name__
)
def test_a_store_is_written_and_read(project, server, variant):
    server.filter = variant
    project.run()
    assert project.run(store=f"{server.url}/out/store") == (10, 0)
    assert same(view(f"{server.url}/out/store"), view(project.store))


def test_checksums_that_the_user_asks_for_are_sent(server, monkeypatch):
    server.filter = without_checksums
    monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", "when_supported")
    with pytest.raises(RemoteError, match="that the server supports this request"):
        s3.put(f"{server.url}/object", b"content")


def test_a_host_of_aws_keeps_its_checksums(server, monkeypatch):
    server.filter = without_checksums
    monkeypatch.setattr(s3, "_AWS_DOMAINS", ("127.0.0.1",))
    with pytest.raises(RemoteError, match="InvalidArgument"):
        s3.put(f"{server.url}/object", b"content")


def test_a_refusal_names_the_permission_that_is_missing(project, server):
    server.filter = listing_only_below_out
    result = invoke("run", project.recipe_file(source=f"{server.url}/images"))
    assert "The policy must allow s3:ListBucket" in result.stderr
    with pytest.raises(RemoteError, match="The policy must allow s3:ListBucket"):
        s3.head(f"{server.url}/images/absent.jpg")

    server.filter = lambda request, ask_moto: (
        ask_moto() if "list-type" in request.args else refusal(403, "AccessDenied")
    )
    with pytest.raises(RemoteError, match="The policy must allow s3:GetObject"):
        s3.read(f"{server.url}/images/cat/0.jpg")
