"""Writes `repositories/`: tiny random models that transformers and timm saved, with those libraries' outputs.

Importing the libraries takes longer than all the tests that use these files, so the files are committed. To renew
them: pip install transformers timm; python tests/pretrained/generate.py
"""

import json
import shutil
from pathlib import Path

import numpy as np
import sentencepiece
import timm
import torch
import transformers as hf
from PIL import Image
from safetensors.torch import save_file
from timm.models._hub import save_for_hf

ROOT = Path(__file__).with_name("repositories")
# The processors' output size, then a size that shrinks one side of the position grid and enlarges the other.
SIZES = {"native": (32, 32), "other": (16, 56)}
CONVNEXT_SIZES = {"native": (32, 32), "other": (40, 70)}
TEXTS = ["a photo of a cat.", "A  Desk_Lamp, (red)", "zebra 42 é", "", "the photo of a dog " * 9]
ENCODER = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
IMAGE = ENCODER | {"patch_size": 8, "image_size": 32}
TIMM_VIT = {"embed_dim": 8, "depth": 2, "num_heads": 2, "mlp_ratio": 1.5, "patch_size": 8, "img_size": 32}
IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}


def create_pixels(size):
    """The tests repeat this formula."""
    return np.random.RandomState(0).randint(0, 256, (2, *size, 3)).astype(np.uint8)


def create_input(size, mean, std):
    return torch.tensor((create_pixels(size) / 255 - mean) / std, dtype=torch.float32).permute(0, 3, 1, 2)


def randomize_weights(model):
    """Default weights hide errors: biases are zero, and layer scales are tiny or one."""
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        is_scale = weight.ndim == 1 and not name.endswith("bias")
        is_kernel = weight.ndim > 1 and name.endswith("weight")
        weight.normal_(float(is_scale), 1.5 * weight[0].numel() ** -0.5 if is_kernel else 0.3)
    return model.eval()


def save_transformers(name, model, processor, get_encoder=lambda model: model, dtype=torch.float32, **options):
    directory = ROOT / name
    randomize_weights(model).to(dtype).save_pretrained(directory, **options)
    processor.save_pretrained(directory)
    encoder, expected = get_encoder(model.float()), {}
    arguments = {"interpolate_pos_encoding": True} if name.startswith(("vit", "siglip")) else {}
    for key, size in (CONVNEXT_SIZES if name == "convnext" else SIZES).items():
        output = encoder(create_input(size, processor.image_mean, processor.image_std), **arguments)
        expected[key] = output.last_hidden_state[:, 0] if name.startswith("vit") else output.pooler_output
    processed = processor(Image.fromarray(create_pixels((48, 80))[0]), return_tensors="pt").pixel_values[0]
    expected["processed"] = restore_pixels(processed, processor.image_mean, processor.image_std)
    np.savez_compressed(directory / "expected.npz", **expected)


def restore_pixels(tensor, mean, std):
    return np.rint(255 * (tensor.permute(1, 2, 0).numpy() * std + mean)).astype(np.uint8)


def save_timm(name, architecture, **arguments):
    directory, is_vit = ROOT / name, architecture.startswith("vit")
    overlay = {"input_size": (3, 32, 32), "test_input_size": None, "crop_pct": 0.88}
    model = randomize_weights(
        timm.create_model(architecture, pretrained_cfg_overlay=overlay, num_classes=3, **arguments)
    )
    save_for_hf(model, directory, model_args=arguments, safe_serialization=True)
    config, expected = timm.data.resolve_model_data_config(model), {}
    for key, size in (SIZES if is_vit else CONVNEXT_SIZES).items():
        loaded = timm.create_model(f"local-dir:{directory}", pretrained=True, **{"img_size": size} if is_vit else {})
        features = loaded.eval().forward_features(create_input(size, config["mean"], config["std"]))
        expected[key] = loaded.forward_head(features, pre_logits=True)
    processed = timm.data.create_transform(**config)(Image.fromarray(create_pixels((48, 80))[0]))
    expected["processed"] = restore_pixels(processed, config["mean"], config["std"])
    np.savez_compressed(directory / "expected.npz", **expected)


def save_siglip():
    tower = {"intermediate_size": 12, "layer_norm_eps": 1e-3}
    text = ENCODER | tower | {"vocab_size": 32, "max_position_embeddings": 16, "bos_token_id": 1, "eos_token_id": 1}
    model = hf.SiglipModel(hf.SiglipConfig(text_config=text, vision_config=IMAGE | tower))
    processor = hf.SiglipImageProcessorPil(size={"height": 32, "width": 32})
    save_transformers("siglip", model, processor, lambda model: model.vision_model, max_shard_size="8KB")
    directory = ROOT / "siglip"
    with (directory / "spiece.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["a photo of a cat", "the photo of a dog", "a red desk lamp"]),
            model_writer=file,
            vocab_size=32,
            hard_vocab_limit=False,
            normalization_rule_name="identity",
            minloglevel=2,
            pad_id=0,
            eos_id=1,
            unk_id=2,
            bos_id=-1,
        )
    tokenizer = hf.SiglipTokenizer(str(directory / "spiece.model"), model_max_length=16)
    tokenizer.save_pretrained(directory)
    token_ids = tokenizer(TEXTS, padding="max_length", truncation=True, return_tensors="pt").input_ids
    output = model(token_ids, create_input(SIZES["native"], 0.5, 0.5))
    arrays = {"token_ids": token_ids, "embeddings": output.text_embeds, "logits": output.logits_per_image}
    np.savez_compressed(directory / "expected_text.npz", texts=TEXTS, **arrays)


def save_module_names(name, model):
    """Replaces the weights file with the state dict, which has the tensor names of transformers 5."""
    save_file(model.state_dict(), ROOT / name / "model.safetensors")


def main():
    shutil.rmtree(ROOT, ignore_errors=True)
    torch.set_grad_enabled(False)
    crop = hf.BitImageProcessorPil(size={"shortest_edge": 36}, crop_size={"height": 32, "width": 32}, **IMAGENET)
    stretch = hf.ViTImageProcessorPil(size={"height": 32, "width": 32})
    dinov2 = IMAGE | {"image_size": 56, "mlp_ratio": 2}
    save_transformers("dinov2", hf.Dinov2Model(hf.Dinov2Config(**dinov2)), crop)
    model = hf.Dinov2WithRegistersForImageClassification(hf.Dinov2WithRegistersConfig(**dinov2, num_register_tokens=2))
    save_transformers("dinov2_registers", model, crop, lambda model: model.dinov2_with_registers)
    save_module_names("dinov2_registers", model)
    model = hf.ViTForImageClassification(hf.ViTConfig(**IMAGE, intermediate_size=12))
    save_transformers("vit_bf16", model, stretch, lambda model: model.vit, torch.bfloat16)
    model = hf.ViTModel(hf.ViTConfig(**IMAGE, intermediate_size=12, qkv_bias=False, hidden_act="quick_gelu"))
    save_transformers("vit_module_names", model, stretch)
    save_module_names("vit_module_names", model)
    save_siglip()
    config = hf.ConvNextConfig(hidden_sizes=[4, 6, 6, 8], depths=[1, 1, 2, 1], layer_norm_eps=0.01)
    processor = hf.ConvNextImageProcessorPil(size={"shortest_edge": 32}, **IMAGENET)
    save_transformers("convnext", hf.ConvNextForImageClassification(config), processor, lambda model: model.convnext)
    save_timm("timm_dinov2_registers", "vit_small_patch14_reg4_dinov2", **TIMM_VIT)
    save_timm("timm_vit_mean", "vit_tiny_patch16_224", **TIMM_VIT, global_pool="avg")
    save_timm("timm_siglip", "vit_base_patch16_siglip_224", **TIMM_VIT)
    save_timm("timm_convnext", "convnext_atto", dims=[4, 6, 6, 8], depths=[1, 1, 2, 1], norm_eps=0.01)
    # The arguments of every architecture name that the loader accepts, as timm's registry passes them.
    from common.interop.pretrained import convnext, timm_vit

    registry = {}
    for module in (timm.models.vision_transformer, timm.models.deit, timm.models.convnext):
        for builder in {"_create_vision_transformer", "_create_deit", "_create_convnext"} & vars(module).keys():
            setattr(module, builder, lambda *_, pretrained=False, **arguments: arguments)
    for name in timm.list_models():
        if timm_vit.ARCHITECTURE_PATTERN.fullmatch(name) or name in convnext.TIMM_ARCHITECTURES:
            registry[name] = timm.models.model_entrypoint(name)()
    rows = ",\n".join(f"{json.dumps(name)}: {json.dumps(arguments)}" for name, arguments in registry.items())
    (ROOT / "timm_registry.json").write_text(f"{{\n{rows}\n}}\n")


if __name__ == "__main__":
    main()
