"""A tiny real model, with its tokenizer, data and a reward under which every group has a gradient."""

import json

import tokenizers
import torch
import transformers

CHARACTERS = "0123456789 +?:QA\nabcdefg"
TEMPLATE = "{% for m in messages %}Q:{{ m.content }}\n{% endfor %}{% if add_generation_prompt %}A:{% endif %}"


def make_model(folder, seed=0, words=(), **shape):
    vocabulary = {token: number for number, token in enumerate(["<eos>", "<unk>", *CHARACTERS, *words])}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="<unk>"))
    inner.decoder = tokenizers.decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<eos>", unk_token="<unk>")
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    config = transformers.LlamaConfig(
        vocab_size=len(vocabulary),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=512,
        initializer_range=0.1,
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=0,
        **shape,
    )
    torch.manual_seed(seed)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


def make_data(path, rows=10):
    lines = [{"prompt": f"Q:{n * 37 % 101}+{n}?" + "a" * (n % 4), "label": str(n * 37 % 101 + n)} for n in range(rows)]
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
