"""Our reading of torch's files, against what was saved."""

import pytest
import torch

from latent_assets.errors import ModelError
from latent_assets.models.checkpoints import KeyMap
from latent_assets.models.repository import ModelFiles
from latent_assets.models.weights import read_weights


def read(path, wanted=""):
    return read_weights(ModelFiles("model", {}, [path], None), KeyMap(wanted=wanted))


@pytest.mark.parametrize("is_zip", [True, False])
def test_views_types_and_parameters(tmp_path, is_zip):
    torch.manual_seed(0)
    whole, parameter, marked = torch.randn(4, 6), torch.nn.Parameter(torch.randn(3)), torch.randn(2)
    parameter.no_decay = marked.no_decay = True
    saved = {"whole": whole, "view": whole.T[1::2, 1:], "parameter": parameter, "marked": marked}
    saved |= {str(t): whole.to(t) for t in (torch.half, torch.bfloat16, torch.double, torch.int16)}
    saved |= {"steps": torch.tensor(7), "mask": whole > 0}
    other = {"x": torch.ones(3, dtype=torch.cfloat), "module": torch.nn.Linear(1, 1)}
    torch.save(other | saved, tmp_path / "a.pt", _use_new_zipfile_serialization=is_zip)
    expected = {name: t.float() if t.is_floating_point() else t for name, t in saved.items()}
    torch.testing.assert_close(read(tmp_path / "a.pt", "(?!x)"), expected, rtol=0, atol=0)


def test_an_unusual_type_matters_only_where_it_is_wanted(tmp_path):
    torch.save({"a": torch.ones(2), "b": torch.ones(2).to(torch.float8_e4m3fn)}, tmp_path / "a.pt")
    assert list(read(tmp_path / "a.pt", "a")) == ["a"]
    with pytest.raises(ModelError, match="b is of a type that is not supported"):
        read(tmp_path / "a.pt")


def test_a_flipped_bit_is_noticed(tmp_path):
    torch.save({"a": torch.ones(8)}, path := tmp_path / "a.pt")
    path.write_bytes(path.read_bytes().replace(b"\0\0\x80?", b"\1\0\x80?", 1))
    with pytest.raises(ModelError, match="CRC"):
        read(path)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("padding", [0, 70_000])
def test_a_torchscript_program_is_never_loaded(tmp_path, padding):
    torch.jit.trace(torch.nn.Linear(1, 1), torch.ones(1)).save(path := tmp_path / "a.pt")
    path.write_bytes(path.read_bytes() + bytes(padding))
    with pytest.raises(ModelError, match="not a zip file" if padding else "TorchScript"):
        read(path)
