"""Write a model of SmolLM2-135M's shape with random weights, for machines that can download nothing.

python benchmarks/shaped.py FOLDER
"""

import random
import string
import sys

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SHAPE = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
SHAPE |= {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True}

rng, inner = random.Random(0), Tokenizer(models.BPE())
inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
words = ["".join(rng.choices(string.ascii_lowercase, k=4)) for _ in range(60_000)]
settings = {"special_tokens": ["<|im_start|>", "<|im_end|>"], "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
trainer = trainers.BpeTrainer(vocab_size=SHAPE["vocab_size"], show_progress=False, **settings)
inner.train_from_iterator([" ".join(words), "system\nuser\nassistant\n" * 99], trainer)
ends = dict.fromkeys(("eos_token", "pad_token"), "<|im_end|>")
PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=TEMPLATE, **ends).save_pretrained(sys.argv[1])
LlamaForCausalLM(LlamaConfig(**SHAPE, bos_token_id=0, eos_token_id=1, pad_token_id=1)).save_pretrained(sys.argv[1])
