"""Language models of a few thousand weights, built without the network, and a task for them."""

import json

import torch

WORDS = ["<end>", "<user>", "<bot>", "<unknown>", "say", "a", "b", "c", "d"]
END = 0  # It also pads.
TEMPLATE = (
    "{% for m in messages %}<user> {{ m.content }} {% endfor %}{% if add_generation_prompt %}<bot>{% endif %}"
)
_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 24}
_GATED = {"intermediate_size": 32, "num_key_value_heads": 1, "attention_dropout": 0.5}
ARCHITECTURES = {
    "gpt2": _SIZES,  # Learned positions, tied weights and dropout.
    "llama": _SIZES | _GATED,
    "mistral": _SIZES | _GATED | {"sliding_window": 4},
}
# Their caches hold more than keys and values, or they count positions in their own way.
_LINEAR = {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 8}
_LINEAR |= {"linear_value_head_dim": 8, "head_dim": 16, "layer_types": ["linear_attention", "full_attention"]}
UNCACHED = {
    "mamba": {"hidden_size": 16, "num_hidden_layers": 2, "state_size": 4},
    "qwen3_5_text": _SIZES | _GATED | _LINEAR,
    "lfm2": _SIZES | _GATED | {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8},
    "openai-gpt": _SIZES,
    "bart": {
        "d_model": 16,
        "decoder_layers": 1,
        "decoder_attention_heads": 2,
        "decoder_ffn_dim": 16,
        "init_std": 0.3,
    },
}


def save_model(folder, architecture="gpt2", template=None, spread=0.1, seed=0):
    """Its generation config asks for all that would part sampling from the model's own distribution."""
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}, "<unknown>")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="<end>", pad_token="<end>", chat_template=template
    ).save_pretrained(folder)
    special = {"bos_token_id": END, "eos_token_id": END, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(
        architecture,
        vocab_size=len(WORDS),
        initializer_range=spread,
        **special,
        **(ARCHITECTURES | UNCACHED | {"bert": _SIZES | _GATED})[architecture],
    )
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    sampling = {"eos_token_id": END, "top_k": 2, "top_p": 0.5, "repetition_penalty": 3.0}
    (folder / "generation_config.json").write_text(json.dumps(sampling))
    return str(folder)


def unpadded_log_probs(model, prompt, completion, temperature):
    """One pass of the transformers module over one whole sequence, with no mask, positions or cache."""
    logits = model(torch.tensor([[*prompt, *completion]]), use_cache=False).logits[0]
    scores = (logits / temperature).log_softmax(-1)
    return torch.stack([scores[len(prompt) - 1 + step, token] for step, token in enumerate(completion)])


def first_word(prompt, completion, answer):
    return completion.split()[:1] == [answer]
