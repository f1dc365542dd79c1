"""Make a copy of a model with its weights rounded to nearest, packed by the library that owns the format.

    python -m experiments.quantise MODEL OUT FORMAT

FORMAT is fp8, gptq, awq, or a scheme of compressed-tensors such as W8A16, W4A16 or FP8_DYNAMIC. There is no
calibration, so a 4-bit copy is worse than those that people publish.
"""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

GROUP = 32


def quantise(source, out, form):
    out, model = Path(out), AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    AutoTokenizer.from_pretrained(source).save_pretrained(out)
    with torch.no_grad():
        if form in _PACKERS:
            _save_packed(model, out, *_PACKERS[form])
        else:
            _save_compressed_tensors(model, out, form)
    return out


def _linear_layers(model):
    layers = {name: each for name, each in model.named_modules() if isinstance(each, torch.nn.Linear)}
    return {name: each for name, each in layers.items() if each is not model.get_output_embeddings()}


def _save_compressed_tensors(model, out, name):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme = preset_name_to_scheme(name, ["Linear"])
    if scheme.weights.group_size:
        scheme.weights.group_size = GROUP
    apply_quantization_config(model, QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"]))
    for layer in _linear_layers(model).values():
        groups = layer.weight.float().unflatten(1, (layer.weight_scale.shape[1], -1))
        layer.weight_scale.copy_(calculate_qparams(groups.amin(2), groups.amax(2), scheme.weights)[0])
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(out)
    compressor.update_config(out)


def _save_packed(model, out, pack, settings):
    model.save_pretrained(out, max_shard_size="1000GB")
    tensors = {name: weight.detach() for name, weight in model.named_parameters()}
    for name, layer in _linear_layers(model).items():
        del tensors[f"{name}.weight"]
        tensors |= {f"{name}.{part}": values.contiguous() for part, values in pack(layer).items()}
    save_file(tensors, out / "model.safetensors", {"format": "pt"})
    config = json.loads((out / "config.json").read_text())
    (out / "config.json").write_text(json.dumps(config | {"quantization_config": settings}, indent=2))


def _fp8(layer):
    blocks = layer.weight.float().unflatten(1, (-1, 16)).unflatten(0, (-1, 16))
    scales = blocks.abs().amax(dim=(1, 3)) / torch.finfo(torch.float8_e4m3fn).max
    codes = (blocks / scales[:, None, :, None]).to(torch.float8_e4m3fn)
    return {"weight": codes.view(layer.weight.shape), "weight_scale_inv": scales}


def _four_bits(layer, packer, pack):
    sizes = {"in_features": layer.in_features, "out_features": layer.out_features, "bias": layer.bias is not None}
    packed = packer(bits=4, group_size=GROUP, sym=True, desc_act=False, **sizes)
    scales = (layer.weight.unflatten(1, (-1, GROUP)).abs().amax(2) / 7).half()
    pack(packed, layer.half(), scales, torch.full_like(scales, 8), torch.arange(layer.in_features).int() // GROUP)
    return packed.state_dict()


def _gptq(layer):
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear

    tensors = _four_bits(layer, TorchLinear, TorchLinear.pack_original)
    return tensors | {"qzeros": tensors["qzeros"] - 0x11111111}  # files hold each zero point less one


def _awq(layer):
    from gptqmodel.nn_modules.qlinear.torch_awq import AwqTorchLinear

    return _four_bits(layer, AwqTorchLinear, AwqTorchLinear.pack)


_PACKERS = {
    "fp8": (_fp8, {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [16, 16]}),
    "gptq": (_gptq, {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": True, "desc_act": False}),
    "awq": (_awq, {"quant_method": "awq", "bits": 4, "group_size": GROUP, "zero_point": True, "version": "gemm"}),
}

if __name__ == "__main__":
    quantise(*sys.argv[1:])
