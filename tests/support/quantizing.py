"""Saves a quantized copy of a checkpoint in real formats. A test skips if the format's library is absent."""

import pytest
import transformers as hf


def load_model(directory, **options):
    return hf.AutoModelForImageTextToText.from_pretrained(directory, **options)


def save_quantized(method, source, directory):
    method(source, directory)
    hf.AutoProcessor.from_pretrained(source).save_pretrained(directory)
    return directory


def nf4(source, directory, **options):
    pytest.importorskip("bitsandbytes")
    config = hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", **options)
    load_model(source, quantization_config=config, device_map="cpu").save_pretrained(directory)


def nf4_with_its_head(source, directory):
    nf4(source, directory, llm_int8_skip_modules=[])


def torchao_int8(source, directory):
    config = hf.TorchAoConfig(pytest.importorskip("torchao.quantization").Int8WeightOnlyConfig(version=2))
    load_model(source, quantization_config=config, device_map="cpu").save_pretrained(directory)


def compressed_int4(source, directory):
    schemes = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors.compressors import ModelCompressor

    weights = schemes.QuantizationArgs(num_bits=4, strategy="channel")
    scheme = schemes.QuantizationScheme(targets=["Linear"], weights=weights)
    model = load_model(source).requires_grad_(False)
    schemes.apply_quantization_config(
        model, schemes.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    )
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            module.weight_scale.data = module.weight.abs().amax(1, keepdim=True) / 7
            module.weight_zero_point.data.zero_()
    compressor = ModelCompressor.from_pretrained_model(model, "pack-quantized")
    compressor.compress_model(model)
    model.save_pretrained(directory)
    compressor.update_config(directory)
