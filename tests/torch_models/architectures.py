"""Small transformers models of twenty architectures, each with a batch that has labels."""

import torch
import transformers as hf

VOCAB, BATCH, SEQ = 53, 4, 8
SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
TOKENS = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
GROUPED = SIZES | TOKENS | {"num_key_value_heads": 2, "max_position_embeddings": 32}
YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 16, "rope_theta": 1e4}
GPT = TOKENS | {"vocab_size": VOCAB, "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 32}
TWO_SIDED = TOKENS | {"vocab_size": VOCAB, "d_model": 32, "decoder_start_token_id": 1}
STACKS = {
    f"{side}_{key}": size
    for side in ("encoder", "decoder")
    for key, size in (("layers", 2), ("attention_heads", 4), ("ffn_dim", 48))
}

# By name: the model type, and its config.
CAUSAL = {
    "llama": ("llama", GROUPED),
    "yarn": ("llama", GROUPED | {"rope_parameters": YARN}),
    "mistral": ("mistral", GROUPED | {"sliding_window": 3}),
    "qwen3": ("qwen3", GROUPED | {"head_dim": 8}),
    "gemma2": ("gemma2", GROUPED | {"head_dim": 8, "sliding_window": 3}),
    "gemma3": ("gemma3_text", GROUPED | {"head_dim": 8, "sliding_window": 3, "sliding_window_pattern": 2}),
    "phi": ("phi", GROUPED),
    "phi3": ("phi3", GROUPED),
    "olmo2": ("olmo2", GROUPED),
    "granite": ("granite", GROUPED | {"residual_multiplier": 0.5, "logits_scaling": 2.0}),
    "starcoder2": ("starcoder2", GROUPED),
    "gpt_neox": ("gpt_neox", SIZES | TOKENS),
    "opt": ("opt", SIZES | TOKENS | {"ffn_dim": 48, "word_embed_proj_dim": 32, "max_position_embeddings": 32}),
    "gpt2": ("gpt2", GPT),
}
OTHERS = {
    "bert": ("bert", SIZES | {"max_position_embeddings": 32}, hf.AutoModelForMaskedLM),
    "t5": ("t5", TWO_SIDED | {"d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}, hf.AutoModelForSeq2SeqLM),
    "bart": ("bart", TWO_SIDED | STACKS | {"max_position_embeddings": 32}, hf.AutoModelForSeq2SeqLM),
    "whisper": (
        "whisper",
        TWO_SIDED | STACKS | {"num_mel_bins": 6, "max_source_positions": 8, "max_target_positions": 16},
        hf.AutoModelForSpeechSeq2Seq,
    ),
    "vit": ("vit", SIZES | {"image_size": 16, "patch_size": 4, "num_labels": 5}, hf.AutoModelForImageClassification),
    "resnet": (
        "resnet",
        {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "num_labels": 5},
        hf.AutoModelForImageClassification,
    ),
}
NAMES = [*CAUSAL, *OTHERS]
ROUTED = GROUPED | {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 8, "moe_intermediate_size": 12}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 12, "qk_rope_head_dim": 8, "qk_nope_head_dim": 4, "v_head_dim": 6}
EXPERTS = {
    "mixtral": ("mixtral", ROUTED | {"output_router_logits": True, "router_aux_loss_coef": 0.5}),
    "qwen3_moe": ("qwen3_moe", ROUTED | {"num_local_experts": 6, "num_experts_per_tok": 3, "num_hidden_layers": 3}),
    "deepseek_v3": (
        "deepseek_v3",
        ROUTED | LATENT | {"n_routed_experts": 8, "num_local_experts": 8, "n_group": 4, "topk_group": 2}
        | {"num_key_value_heads": 4, "first_k_dense_replace": 1},
    ),
    "gpt_oss": ("gpt_oss", ROUTED | {"sliding_window": 3, "max_position_embeddings": 131072}),
}  # fmt: skip


def config_of(name, **changes):
    kind, settings, *_ = (CAUSAL | OTHERS | EXPERTS)[name]
    config = hf.AutoConfig.for_model(kind, **settings | changes, use_cache=False)
    for key, value in config.to_dict().items():
        if ("drop" in key) and isinstance(value, float):
            setattr(config, key, 0.0)
    return config


def built(name, **changes):
    """The model, in training mode but with no dropout, and its keyword arguments."""
    torch.manual_seed(0)
    model = (
        (OTHERS[name][2] if name in OTHERS else hf.AutoModelForCausalLM).from_config(config_of(name, **changes)).train()
    )
    with torch.no_grad():
        # Biases start at zero and scales at one, which would hide a mistake in either.
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    ids, labels = torch.randint(3, VOCAB, (2, BATCH, SEQ))
    labels[0, -2:] = -100
    mask = torch.arange(SEQ) < torch.tensor([6, 8, 8, 7])[:, None]
    if name in ("vit", "resnet"):
        return model, {"pixel_values": torch.randn(BATCH, 3, 16, 16), "labels": ids[:, 0] % 5}
    if name == "whisper":
        return model, {"input_features": torch.randn(BATCH, 6, 16), "labels": labels}
    return model, {"input_ids": ids, "labels": labels} | ({"attention_mask": mask.long()} if name in OTHERS else {})


# By name: the class, and whether to train it with a fused optimizer.
PRETRAINED = {
    "HuggingFaceTB/SmolLM2-135M": (hf.AutoModelForCausalLM, True),
    "google-bert/bert-base-uncased": (hf.AutoModelForMaskedLM, False),
    "google-t5/t5-small": (hf.AutoModelForSeq2SeqLM, False),
    "google/vit-base-patch16-224": (hf.AutoModelForImageClassification, True),
}


def pretrained(name):
    torch.manual_seed(0)
    ids, images = torch.randint(1000, 5000, (2, 16)), torch.randn(1, 3, 224, 224)
    batch = {"pixel_values": images, "labels": ids[0, :1] % 7} if "vit" in name else {"input_ids": ids, "labels": ids}
    return *PRETRAINED[name], batch
