"""The combinations of options that every back end is tried on. Each costs Triton a compilation."""

import torch

from tests.attention.scenario import Scenario

HALF, FLOAT = torch.float16, torch.float32
VARIANTS = {
    "causal": Scenario(sizes=(128, 128)),
    "unmasked_cross": Scenario("sbhd", "no_mask", HALF, cross=True, packing="2hd"),
    "top_left_cross": Scenario(heads=(6, 1), cross=True, packing="hsd"),
    "bottom_right_window": Scenario(mask="causal_bottom_right", cross=True, window=(70, 0)),
    "packed_qkv": Scenario("thd", "padding_causal", heads=(3, 3), sizes=(128, 128), packing="3hd"),
    "gaps": Scenario("thd", "padding_causal", padding="gaps"),
    "gaps_bottom_right": Scenario(
        "thd", "padding_causal_bottom_right", HALF, cross=True, padding="gaps", packing="h2d"
    ),
    "packed_band": Scenario("thd", "padding", cross=True, window=(33, 9), bottom_right=False),
    "padded_interleaved": Scenario("sbhd", "padding", heads=(2, 2), packing="h3d"),
    "left_padding": Scenario(mask="padding_causal", padding="left", softmax="learnable"),
    "holes_cross": Scenario("sbhd", "padding", cross=True, padding="holes", window=(20, 130)),
    "unequal_heads": Scenario("thd", "padding_causal", heads=(2, 2), sizes=(192, 128)),
    "wide_heads": Scenario(heads=(2, 1), sizes=(256, 256), softmax="off-by-one"),
    "widest_heads": Scenario(mask="no_mask", heads=(1, 1), sizes=(512, 512)),
    "odd_heads": Scenario("sbhd", dtype=HALF, heads=(3, 1), sizes=(25, 40), scale=-0.3),
    "float32": Scenario("thd", "padding_causal", FLOAT, sizes=(32, 32)),
    "arbitrary": Scenario(mask="arbitrary", cross=True, bias="pre_scale_bias", bias_axes="hq"),
    "bias": Scenario(mask="padding", padding="left", bias="post_scale_bias", max_logit=True),
    "packed_key_bias": Scenario("thd", "padding", bias="post_scale_bias", bias_axes="", softcap=3),
    "alibi": Scenario(
        mask="padding_causal_bottom_right", heads=(6, 2), cross=True, bias="alibi", bias_axes=""
    ),
    "slopes_softcap": Scenario(mask="no_mask", bias="alibi", softcap=2.0, max_logit=True),
    "dropout": Scenario("thd", "padding_causal", window=(50, 0), dropout=0.25, softmax="learnable"),
}
