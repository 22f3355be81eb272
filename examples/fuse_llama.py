"""Generate text with a Llama or a Qwen3 whose residual adds, norms and RoPE are fused by xnorm.

Needs torch and transformers. The default model is a download of 270 MB from Hugging Face.
"""

import argparse
import time
from functools import partial

import torch
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import xnorm
from xnorm import post


def add_and_norm(norm, x, residual):
    return xnorm.add_rms_norm(x, residual, norm.weight, eps=norm.variance_epsilon)


def rotated(heads, norm, rotation):
    """Qwen3 normalizes each head before the rotation, and Llama does not."""
    if norm is None:
        return xnorm.elementwise(heads, rotation, out=heads)
    return xnorm.rms_norm(heads, norm.weight, eps=norm.variance_epsilon, post=rotation, out=heads)


def attend(attention, x, rotation, cache):
    q, k, v = (
        projection(x).unflatten(-1, (-1, attention.head_dim)).transpose(1, 2)
        for projection in (attention.q_proj, attention.k_proj, attention.v_proj)
    )
    q = rotated(q, getattr(attention, "q_norm", None), rotation)
    k = rotated(k, getattr(attention, "k_norm", None), rotation)
    k, v = cache.update(k, v, attention.layer_idx)
    is_prompt = x.shape[1] > 1
    heads = functional.scaled_dot_product_attention(q, k, v, is_causal=is_prompt, enable_gqa=True)
    return attention.o_proj(heads.transpose(1, 2).flatten(2))


def fused_logits(model, tokens, cache):
    """Each norm also adds the result of the block before it to the residual stream."""
    decoder = model.model
    x = decoder.embed_tokens(tokens)
    positions = cache.get_seq_length() + torch.arange(tokens.shape[1])
    rotation = post.rotate(*decoder.rotary_emb(x, positions[None]))
    stream = torch.zeros_like(x)
    for layer in decoder.layers:
        x, stream = add_and_norm(layer.input_layernorm, x, stream)
        x = attend(layer.self_attn, x, rotation, cache)
        x, stream = add_and_norm(layer.post_attention_layernorm, x, stream)
        x = layer.mlp(x)
    x, _ = add_and_norm(decoder.norm, x[:, -1], stream[:, -1])
    return model.lm_head(x)


def original_logits(model, tokens, cache):
    return model(tokens, None, None, cache, logits_to_keep=1).logits[:, -1]


@torch.inference_mode()
def generate(next_logits, prompt, count):
    """The likeliest tokens, one after another, and the logits that chose them."""
    tokens, cache, logits = prompt, DynamicCache(), []
    for _ in range(count):
        logits.append(next_logits(tokens, cache))
        tokens = logits[-1].argmax(-1, keepdim=True)
    logits = torch.stack(logits, 1)
    return logits.argmax(-1), logits


def compare(model, prompt, count):
    """Print the times of the original and the fused model, and return the tokens."""
    config = model.config
    if config.model_type not in ("llama", "qwen3") or getattr(config, "sliding_window", None):
        raise SystemExit("The model must be a Llama or a Qwen3, with no sliding window.")
    results = []
    for name, logits in {"transformers": original_logits, "xnorm": fused_logits}.items():
        generate(partial(logits, model), prompt, 2)  # compiles the kernels
        start = time.perf_counter()
        results.append(generate(partial(logits, model), prompt, count))
        print(f"{name}: {count} tokens in {time.perf_counter() - start:.2f} s")
    (theirs, their_logits), (ours, our_logits) = results
    if not torch.equal(ours, theirs):
        raise SystemExit("The fused model chose other tokens.")
    print(f"the same tokens, from logits within {(our_logits - their_logits).abs().max():.1e}")
    return ours


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt", default="Write a short story about a lighthouse.")
    parser.add_argument("--tokens", type=int, default=48)
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    chat = [{"role": "user", "content": options.prompt}]
    prompt = tokenizer.apply_chat_template(
        chat, add_generation_prompt=True, return_dict=True, return_tensors="pt"
    )
    print(tokenizer.decode(compare(model, prompt.input_ids, options.tokens)[0]))


if __name__ == "__main__":
    main()
