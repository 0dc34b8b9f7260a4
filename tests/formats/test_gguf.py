"""GGUF in and out, against the gguf package's own reader and writer."""

import contextlib
import struct

import gguf
import numpy as np
import pytest
from gguf import GGUFValueType

import nbllm
from nbllm import NbllmError
from nbllm.formats.gguf_reader import read_gguf
from nbllm.formats.gguf_writer import write_gguf
from nbllm.formats.stored_tensor import StoredTensor
from nbllm.models.body import Body
from nbllm.models.weights import Weights
from nbllm.text.tokenizer import Tokenizer
from tests.support import edited, weights_of


def write_with_package(path, endianness=gguf.GGUFEndian.LITTLE):
    writer = gguf.GGUFWriter(path, "llama", endianess=endianness)
    writer.add_custom_alignment(128)
    for kind in set(GGUFValueType) - {GGUFValueType.ARRAY}:
        value = {GGUFValueType.STRING: "naïve 🦙", GGUFValueType.BOOL: True}.get(kind, 7)
        writer.add_key_value(f"one.{kind.name}", value, kind)
        writer.add_key_value(f"many.{kind.name}", [value] * 3, GGUFValueType.ARRAY, kind)
    writer.add_key_value("empty", "", GGUFValueType.STRING)
    writer.add_key_value("not.utf8", b"\xff\xfe", GGUFValueType.STRING)
    writer.add_tensor("cube", np.arange(30, dtype=np.float32).reshape(2, 3, 5))
    writer.add_tensor("half", np.arange(7, dtype=np.float16))
    blocks = gguf.quantize(np.ones((2, 64), np.float32), gguf.GGMLQuantizationType.Q8_0)
    writer.add_tensor("blocks", blocks, raw_dtype=gguf.GGMLQuantizationType.Q8_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_a_file_with_every_kind_of_value_is_written_back_byte_for_byte(tmp_path):
    model = read_gguf(write_with_package(tmp_path / "in.gguf"))
    assert model.get("one.STRING", str) == "naïve 🦙"
    assert model.get_list("many.INT8", int) == [7, 7, 7]
    assert model.tensors["cube"].load()[1, 2, 4] == 29
    write_gguf(model, tmp_path / "out.gguf")
    assert (tmp_path / "out.gguf").read_bytes() == (tmp_path / "in.gguf").read_bytes()


def test_an_empty_array_is_kept(tmp_path, small_model):
    model = read_gguf(small_model)
    model.metadata["general.tags"] = gguf.GGUFValue([], GGUFValueType.ARRAY, GGUFValueType.STRING)
    write_gguf(model, tmp_path / "out.gguf")
    assert read_gguf(tmp_path / "out.gguf").metadata == model.metadata


@pytest.mark.parametrize(("name", "file_type", "precision"), [("f16", 1, 2**-11), ("bf16", 32, 2**-8)])
def test_converting_rounds_the_matrices_and_keeps_vectors_f32(
    tmp_path, small_model, name, file_type, precision
):
    nbllm.convert(small_model, tmp_path / "out.gguf", nbllm.ConvertSettings(type=name))
    reader = gguf.GGUFReader(tmp_path / "out.gguf")
    original = weights_of(small_model)
    assert reader.fields["general.file_type"].contents() == file_type
    for tensor in reader.tensors:
        assert tensor.tensor_type.name == ("F32" if len(tensor.shape) == 1 else name.upper())
        values = gguf.dequantize(tensor.data, tensor.tensor_type)
        np.testing.assert_allclose(values, original[tensor.name], rtol=precision, atol=2**-25)


def test_a_weight_too_large_for_f16_leaves_the_old_output_alone(tmp_path, small_model):
    huge = {"blk.1.attn_q.weight": StoredTensor.of(np.full((24, 24), 7e4))}
    source = edited(small_model, tmp_path / "in.gguf", tensors=huge)
    output = tmp_path / "out.gguf"
    output.write_text("old")
    with pytest.raises(NbllmError, match=r"blk\.1\.attn_q\.weight.*try bf16"):
        nbllm.convert(source, output, nbllm.ConvertSettings(type="f16"))
    assert output.read_text() == "old"
    assert sorted(tmp_path.iterdir()) == [source, output]


def test_a_file_cut_anywhere_is_called_truncated(tmp_path):
    whole = write_with_package(tmp_path / "whole.gguf").read_bytes()
    for length in range(4, len(whole) - 128):
        (tmp_path / "cut.gguf").write_bytes(whole[:length])
        with pytest.raises(NbllmError, match="truncated"):
            read_gguf(tmp_path / "cut.gguf")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"Just some text", "not a GGUF file"),
        (b"version https://git-lfs.example/spec/v1", "LFS pointer"),
        (b"<!DOCTYPE html>", "web page"),
        (b"GGUF" + struct.pack("<IQQ", 1, 0, 0), "version 1"),
        (b"GGUF" + struct.pack(">IQQ", 3, 0, 0), "big-endian"),
        (b"GGUF" + struct.pack("<IQQ", 3, 2**63, 2**63), "truncated"),
        (b"GGUF" + struct.pack("<IQQQcIIQ", 3, 0, 1, 1, b"k", 9, 8, 2**62), "truncated"),
        (b"GGUF" + struct.pack("<IQQQcI", 3, 0, 1, 1, b"k", 99), "k has type 99"),
    ],
)
def test_a_foreign_file_is_named_for_what_it_is(tmp_path, content, message):
    (tmp_path / "model.gguf").write_bytes(content)
    with pytest.raises(NbllmError, match=message):
        read_gguf(tmp_path / "model.gguf")


def test_a_corrupted_header_loads_or_is_refused_cleanly(tmp_path, small_model):
    whole = small_model.read_bytes()
    random = np.random.default_rng(0)
    header_size = gguf.GGUFReader(small_model).data_offset
    loaded = 0
    for case in range(600):
        damaged = bytearray(whole)
        damaged[random.integers(header_size)] = random.choice([0, 1, 2, 9, 65, 127, 255])
        path = tmp_path / f"{case}.gguf"  # the last one may still be mapped
        path.write_bytes(damaged)
        with contextlib.suppress(NbllmError):
            model = read_gguf(path)
            embedding = Body(Weights(model), 4).weights["token_embd.weight"]
            assert Tokenizer(model).encode("Some  text.").max() < embedding.shape[0]
            loaded += 1
    assert 0 < loaded < 600
