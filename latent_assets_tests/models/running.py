from latent_assets.models import find_vae
from latent_assets.models.device import Device
from latent_assets.models.runner import Runner
from latent_assets.recipe import VaeSettings
from latent_assets_tests import reference
from latent_assets_tests.datasets import jpeg


def crops(size, count=2):
    return [reference.adm_crop(jpeg(seed), size) for seed in range(count)]


def vae(model, size=32, **settings):
    return find_vae(VaeSettings(model=str(model), **settings), size)


def run_model(model, images, precision="float32", storage="float32", device=None):
    device = device or Device()
    keys = [f"{n}.jpg" for n in range(len(images))]
    return Runner(model, device, precision, storage).start(device.upload(images), keys)()
