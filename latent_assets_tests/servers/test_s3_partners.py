"""Partners and videos in a bucket give the store that they give on a disk."""

import json

import pytest
from PIL import ImageOps

from latent_assets_tests.datasets import encoded, picture, write_files, write_tar
from latent_assets_tests.servers.test_s3_variants import aws_environment, server  # noqa: F401
from latent_assets_tests.videos import mp4
from latent_assets_tests.views import same, view

pytestmark = pytest.mark.servers


def upload(bucket, folder, files):
    """Write the files to the bucket and to the folder."""
    import boto3  # Only `make test-servers` installs it.

    write_files(folder, files)
    client = boto3.Session().client("s3")
    for name, data in files.items():
        client.put_object(Bucket=bucket, Key=name, Body=data)


@pytest.mark.parametrize("place", ["folder", "column"])
def test_partners_in_a_bucket_are_paired_and_followed(server, project, place):  # noqa: F811
    files, rows = {}, []
    for seed, key in enumerate(project.files):
        name = key.replace(".jpg", ".png")
        files[f"be fore+é/{name}"] = encoded(ImageOps.invert(picture(seed)), "PNG")
        files[f"masks/{name}"] = encoded(picture(seed).convert("L"), "PNG")
        rows.append(json.dumps({"file_name": key, "before": f"../be fore+é/{name}"}))
    del files["be fore+é/dog/9.png"]
    upload(
        server.bucket, project.folder, files | {"images/metadata.jsonl": "\n".join(rows).encode()}
    )

    def keys_for(top):
        control = {"folder": f"{top}/be fore+é"} if place == "folder" else {"column": "before"}
        return {"source": f"{top}/images", "controls": control, "mask": f"{top}/masks"}

    project.settings |= keys_for(server.url) | {"num_workers": 1}
    assert sum(project.run()) == 18
    assert list(project.open().rejects) == ["dog/9.jpg"]
    assert sum(project.run()) == 0
    edits = {
        f"be fore+é/{name}.png": encoded(picture(int(name[-1])), "PNG")
        for name in ("cat/1", "dog/9")
    }
    upload(server.bucket, project.folder, edits)
    assert sum(project.run()) == 3
    project.run(store="local.zarr", num_workers=0, **keys_for(project.folder))
    assert same(view(project.store), view(project.folder / "local.zarr"))


def test_videos_in_a_bucket_give_the_clips_of_a_disk(server, project):  # noqa: F811
    write_tar(project.folder / "packed.tar", {"c.mp4": mp4(2)})
    files = {"a #1.mp4": mp4(), "a #1.txt": b"a pattern", "cut.mp4": mp4()[:-99]}
    files["packed.tar"] = (project.folder / "packed.tar").read_bytes()
    upload(server.bucket, project.folder, {f"videos/{name}": data for name, data in files.items()})
    video = {"size": 32, "step": 8, "frames": [5], "fps": 16, "clips": "consecutive"}
    project.settings |= {"image": None, "video": video, "vae": {"model": "builtin:tiny"}}
    project.settings |= {"source": f"{server.url}/videos", "max_rejected": 0.5}
    assert sum(project.run(num_workers=1)) == 3 + 6
    assert sum(project.run()) == 0
    project.run(store="local.zarr", source="videos")
    assert same(view(project.store), view(project.folder / "local.zarr"))
    assert list(project.open().rejects) == ["cut.mp4"]
