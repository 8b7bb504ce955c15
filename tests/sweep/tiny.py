"""Builds any of transformers' architectures at a tiny size, with inputs to suit."""

import copy
import functools
import inspect

import torch
from transformers import AutoConfig, AutoModel

BATCH, TOKENS, VOCABULARY, LAYERS, WIDTH, IMAGE_SIDE = 2, 16, 128, 2, 32, 64
MOST_WEIGHTS = 3_000_000

LAYER_COUNTS = ("num_hidden_layers", "num_layers", "n_layer")


def at_most(limit, names):
    return dict.fromkeys(names.split(), limit)


LIMITS = {
    **dict.fromkeys(LAYER_COUNTS, LAYERS),
    **at_most(LAYERS, "n_layers depth encoder_layers decoder_layers"),
    **at_most(LAYERS, "num_encoder_layers num_decoder_layers"),
    **at_most(1, "depths first_k_dense_replace n_group topk_group n_groups"),
    **at_most(2, "num_attention_heads num_key_value_heads num_heads n_head n_heads"),
    **at_most(2, "encoder_attention_heads decoder_attention_heads num_kv_heads"),
    **at_most(2, "linear_num_key_heads linear_num_value_heads index_n_heads"),
    **at_most(2, "num_experts_per_tok moe_topk moe_k"),
    **at_most(4, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    **at_most(4, "num_conv_pos_embedding_groups mamba_n_heads"),
    **at_most(8, "qk_rope_head_dim qk_nope_head_dim chunk_size mamba_chunk_size"),
    **at_most(16, "head_dim d_kv v_head_dim qk_head_dim kv_channels rotary_dim"),
    **at_most(16, "kv_lora_rank q_lora_rank state_size mamba_d_state mamba_d_head"),
    **at_most(16, "linear_key_head_dim linear_value_head_dim"),
    **at_most(16, "conv_dim num_conv_pos_embeddings num_queries"),
    **at_most(WIDTH, "hidden_size hidden_sizes d_model n_embd dim embed_dim emb_dim"),
    **at_most(WIDTH, "embedding_size projection_dim word_embed_proj_dim"),
    **at_most(WIDTH, "out_hidden_size output_hidden_size pooler_hidden_size"),
    **at_most(2 * WIDTH, "intermediate_size intermediate_size_mlp hidden_dim mlp_dim"),
    **at_most(2 * WIDTH, "d_ff dff ffn_dim ffn_hidden_size n_inner d_inner"),
    **at_most(2 * WIDTH, "encoder_ffn_dim decoder_ffn_dim moe_intermediate_size"),
    **at_most(2 * WIDTH, "shared_expert_intermediate_size shared_intermediate_size"),
    **at_most(IMAGE_SIDE, "image_size"),
    **at_most(VOCABULARY, "vocab_size src_vocab_size tgt_vocab_size"),
    **at_most(VOCABULARY, "decoder_vocab_size vocab_size_per_layer_input"),
    **at_most(64, "max_source_positions"),
    **at_most(512, "max_position_embeddings n_positions"),
}


def shrink(settings):
    layers = [settings.get(name) for name in LAYER_COUNTS]

    def shrunk(name, value):
        if isinstance(value, dict):
            return shrink(value)
        if isinstance(value, list | tuple):
            if len(value) > LAYERS and len(value) in layers:
                # The first and the last layer often differ in kind.
                value = [value[0], value[-1]]
            return [shrunk(name, item) for item in value]
        if type(value) is not int:
            return value
        if str(name).endswith(("token_id", "token_index")) and value >= VOCABULARY:
            return VOCABULARY - 1
        return min(value, LIMITS.get(name, value))

    small = {name: shrunk(name, value) for name, value in settings.items()}
    # These follow from the sizes above.
    if settings.get("head_dim") and settings["head_dim"] == settings.get(
        "qk_rope_head_dim"
    ):
        small["head_dim"] = small["qk_rope_head_dim"]
    for name in ("out_features", "out_indices", "stage_names"):
        small.pop(name, None)
    return small


@functools.cache
def tiny_settings(model_type):
    default = AutoConfig.for_model(model_type)
    settings = shrink(default.to_dict()) | {"use_cache": False}
    # Only the first build gets here, and it must draw the same weights as later ones.
    with torch.random.fork_rng(devices=[]), torch.device("meta"):
        weights = AutoModel.from_config(
            default.from_dict(copy.deepcopy(settings))
        ).num_parameters()
    if weights > MOST_WEIGHTS:
        raise ValueError(f"it still has {weights} weights")
    return type(default), settings


def tiny_model(model_type, kind=AutoModel):
    config_class, settings = tiny_settings(model_type)
    config = config_class.from_dict(copy.deepcopy(settings))
    return kind.from_config(config, dtype=torch.float32).train()


def tokens():
    return torch.randint(3, VOCABULARY - 1, (BATCH, TOKENS))


def padding_mask():
    mask = torch.ones(BATCH, TOKENS, dtype=torch.long)
    mask[1, -3:] = 0
    return mask


def pixels(config):
    config = getattr(config, "vision_config", config)
    side = getattr(config, "image_size", None) or IMAGE_SIDE
    shape = (side, side) if isinstance(side, int) else side
    frames = [config.num_frames] if hasattr(config, "num_frames") else []
    return torch.randn(BATCH, *frames, getattr(config, "num_channels", 3), *shape)


def spectrogram(config):
    bins = getattr(config, "num_mel_bins", 80)
    if hasattr(config, "max_source_positions") and hasattr(config, "num_mel_bins"):
        return torch.randn(BATCH, bins, 2 * config.max_source_positions)
    return torch.randn(BATCH, 64, getattr(config, "feature_projection_input_dim", bins))


def inputs_for(model):
    config, main = model.config, model.main_input_name
    accepted = inspect.signature(model.forward).parameters
    makers = {
        "input_ids": tokens,
        "pixel_values": lambda: pixels(config),
        "input_values": lambda: torch.randn(BATCH, 4000),
        "input_features": lambda: spectrogram(config),
    }
    if main not in makers:
        raise ValueError(f"there is no recipe for its {main}")
    inputs = {main: makers[main]()}
    if main == "input_ids" and "attention_mask" in accepted:
        inputs["attention_mask"] = padding_mask()
    if "decoder_input_ids" in accepted:
        inputs["decoder_input_ids"] = tokens()
    if "return_loss" in accepted and "pixel_values" in accepted:
        inputs |= {"input_ids": tokens(), "pixel_values": pixels(config)}
    return inputs
