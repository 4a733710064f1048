"""This module maps the tensor names of a KL autoencoder's checkpoints to those of diffusers."""

from latent_assets.models.checkpoints import KeyMap

_FROM_EARLY_DIFFUSERS = [
    (r"\.query\.", ".to_q."),
    (r"\.key\.", ".to_k."),
    (r"\.value\.", ".to_v."),
    (r"\.proj_attn\.", ".to_out.0."),
]
# Stable Diffusion and MAR keep the layout of CompVis's latent diffusion.
_FROM_LATENT_DIFFUSION = [
    (r"\.down\.(\d+)\.block\.", r".down_blocks.\1.resnets."),
    (r"\.down\.(\d+)\.attn\.", r".down_blocks.\1.attentions."),
    (r"\.down\.(\d+)\.downsample\.", r".down_blocks.\1.downsamplers.0."),
    (r"\.mid\.block_1\.", ".mid_block.resnets.0."),
    (r"\.mid\.block_2\.", ".mid_block.resnets.1."),
    (r"\.mid\.attn_1\.", ".mid_block.attentions.0."),
    (r"\.nin_shortcut\.", ".conv_shortcut."),
    (r"\.norm_out\.", ".conv_norm_out."),
    (r"(\.attentions\.\d+)\.norm\.", r"\1.group_norm."),
    (r"(\.attentions\.\d+)\.([qkv])\.", r"\1.to_\2."),
    (r"(\.attentions\.\d+)\.proj_out\.", r"\1.to_out.0."),
]
# FLUX.2's own checkpoint nests these two convolutions under `encoder.` and `decoder.`.
_FROM_FLUX_2 = [(r"^(?:en|de)coder\.((?:post_)?quant_conv\.)", r"\1")]

KL_KEYS = KeyMap(
    prefixes=[
        wrapper + part
        for wrapper in ("", "model.", "state_dict.")
        for part in ("", "first_stage_model.", "vae.")
    ],
    marker="encoder.conv_in.",
    wanted=r"encoder\.|quant_conv\.",
    renames=_FROM_EARLY_DIFFUSERS + _FROM_LATENT_DIFFUSION + _FROM_FLUX_2,
)


def decoder_keys(levels: int) -> KeyMap:
    """Map the decoder's names. Latent diffusion numbers its levels in the reverse order."""
    parts = {"block": "resnets", "attn": "attentions", "upsample": "upsamplers.0"}
    upward = [
        (rf"\.up\.{level}\.{theirs}\.", f".up_blocks.{levels - 1 - level}.{ours}.")
        for level in range(levels)
        for theirs, ours in parts.items()
    ]
    return KL_KEYS._replace(
        wanted=r"decoder\.|post_quant_conv\.", renames=[*upward, *KL_KEYS.renames]
    )
