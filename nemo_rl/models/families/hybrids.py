"""Nemotron-H, most of whose layers are Mamba 2, and LFM2, most of whose layers are short convolutions."""

from typing import Any

from nemo_rl.models.families.family import INPUTS, OUTPUTS, Family, PlainAttention, RecurrentLayer, Split


def _mamba_channels(block: Any) -> list[int]:
    """Return the widths of the values, keys and queries, which one convolution covers."""
    key_width = block.n_groups * block.ssm_state_size
    return [block.intermediate_size, key_width, key_width]


_MAMBA = {
    "in_proj": Split(0, lambda block: [block.intermediate_size, *_mamba_channels(block), block.num_heads]),
    "conv1d": Split(0, _mamba_channels),
    "dt_bias": OUTPUTS,
    "A_log": OUTPUTS,
    "D": OUTPUTS,
    "norm": OUTPUTS,  # it normalises each key head's values by themselves
    "out_proj": INPUTS,
}
_LFM2_CONVOLUTION = {
    "in_proj": Split(0, lambda block: [block.conv.in_channels] * 3),
    "conv": OUTPUTS,
    "out_proj": INPUTS,
}
_LFM2_ATTENTION = {"q_proj": OUTPUTS, "k_proj": OUTPUTS, "v_proj": OUTPUTS, "out_proj": INPUTS}
_LFM2_MLP = {"w1": OUTPUTS, "w3": OUTPUTS, "w2": INPUTS}
_LFM2_PLAIN_ATTENTION = PlainAttention(output="out_proj", query_norm="q_layernorm", key_norm="k_layernorm")

FAMILIES = [
    Family(
        "Nemotron-H",
        ("nemotron_h",),
        recurrent_layer=RecurrentLayer("NemotronHMamba2Mixer", "mamba2", "mamba_num_heads", "n_groups"),
        attention=None,
        blocks={"NemotronHMamba2Mixer": _MAMBA, "NemotronHMLP": {"up_proj": OUTPUTS, "down_proj": INPUTS}},
        refused_by_peft=("out_proj",),
    ),
    Family(
        "LFM2",
        ("lfm2",),
        recurrent_layer=RecurrentLayer("Lfm2ShortConv", "short_convolution"),
        attention=_LFM2_PLAIN_ATTENTION,
        feed_forward=("w1", "w3", "w2"),
        blocks={"Lfm2ShortConv": _LFM2_CONVOLUTION, "Lfm2Attention": _LFM2_ATTENTION, "Lfm2MLP": _LFM2_MLP},
        engine_settings=lambda config: {"block_dim": config.hidden_size, "conv_dim": config.hidden_size},
    ),
    Family(
        "LFM2-MoE",
        ("lfm2_moe",),
        recurrent_layer=RecurrentLayer("Lfm2MoeShortConv", "short_convolution"),
        attention=_LFM2_PLAIN_ATTENTION,
        feed_forward=("w1", "w3", "w2"),
        blocks={"Lfm2MoeShortConv": _LFM2_CONVOLUTION, "Lfm2MoeAttention": _LFM2_ATTENTION, "Lfm2MoeMLP": _LFM2_MLP},
    ),
]
