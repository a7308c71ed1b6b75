"""Tiny random models, and the plain, slow computations that the fast ones are held to."""

import copy
import random

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from drillyard.model.loading import load_player
from drillyard.model.pattern import restrict
from drillyard.model.sampler import Request, Sampler
from drillyard.model.scoring import Sample, score
from drillyard.options import ReplyOptions, TrainOptions
from drillyard.records import Draw, Sampling

TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "<|start|>{{ message.role }}\n{{ message.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
# Like Qwen3's: tools, calls, a switch, and reasoning that only the last message keeps.
THINKER = (
    "{{ bos_token }}{% if tools %}<|start|>tools\n{{ tools | tojson }}<|end|>\n{% endif %}{% for message in messages %}"
    "<|start|>{{ message.role }}\n"
    "{% if loop.last and message.reasoning_content %}<think>\n{{ message.reasoning_content }}\n</think>\n\n{% endif %}"
    "{{ message.content }}{% for call in message.tool_calls or [] %}"
    "<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)
TEXT = "system user assistant Guess my number. Higher. Lower. Right. Say the word again: yes or no, hello there"
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}


def tokenizer(template=TEMPLATE, specials=()):
    """It adds a BOS of its own, and pads with its end-of-turn token, as many real ones do."""
    inner = Tokenizer(models.BPE())
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=320,
        special_tokens=["<|bos|>", "<|start|>", "<|end|>", *specials],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    inner.train_from_iterator([TEXT], trainer)
    inner.add_tokens([mark for mark in ("<think>", "</think>", "<tool_call>", "</tool_call>") if mark in template])
    inner.post_processor = processors.TemplateProcessing(single="<|bos|> $A", special_tokens=[("<|bos|>", 0)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<|bos|>", eos_token="<|end|>", pad_token="<|end|>", chat_template=template
    )


def save_tiny(folder, family="llama", template=TEMPLATE, specials=(), **changes):
    words = tokenizer(template, specials)
    settings = SIZES | {"num_key_value_heads": 2, "attention_dropout": 0.5, "initializer_range": 0.1}
    settings |= {"vocab_size": len(words), "bos_token_id": 0, "eos_token_id": 2, "pad_token_id": 2}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **settings | changes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    words.save_pretrained(folder)
    return folder


def load(folder, precision="float32", **options):
    """It trains where `lora_rank` or `full` is given."""
    kind = TrainOptions if options.keys() & {"lora_rank", "full"} else ReplyOptions
    return load_player(str(folder), kind(precision=precision, **options))


def stir(network, seed=0):
    """Move a new adapter off zero, where half of its gradient vanishes."""
    generator = torch.Generator().manual_seed(seed)
    weights = network.weights()
    network.assign(
        {name: old + 0.05 * torch.randn(old.shape, generator=generator).to(old) for name, old in weights.items()}
    )
    return network


def stock(network):
    """A copy that runs on transformers' and PEFT's own code alone."""
    patched = {module: vars(module).pop("forward") for module in network.model.modules() if "forward" in vars(module)}
    model = copy.deepcopy(network.model)
    for module, forward in patched.items():
        module.forward = forward
    model.set_attn_implementation("eager")
    return model


def plain_logprobs(model, sample, temperature=1.0):
    logits = model(input_ids=torch.tensor([sample.ids], device=model.device), use_cache=False).logits[
        0, [position - 1 for position in sample.positions]
    ]
    logprobs = restrict(logits.float() / temperature, [draw.support for draw in sample.draws]).log_softmax(1)
    return logprobs[range(len(logprobs)), [draw.token for draw in sample.draws]].cpu()


def gradient(model):
    """Take the accumulated gradient as one vector."""
    flat = torch.cat([parameter.grad.flatten() for parameter in model.parameters() if parameter.grad is not None])
    model.zero_grad()
    return flat


def requests(prompts, pattern=None):
    return [Request(tuple(prompt), pattern, random.Random(index)) for index, prompt in enumerate(prompts)]


def played(network, pattern=None, sampler=None):
    """Two turns of four episodes."""
    sampler, prompts = sampler or Sampler(network, records=True), [(5, 6, 7), (5, 6, 7), (5, 6, 8, 9), (4,)]
    for _ in range(2):
        replies = sampler.sample(requests(prompts, pattern), Sampling(12, 0.8))
        rows = [(*prompt, *(draw.token for draw in draws)) for prompt, draws in zip(prompts, replies, strict=True)]
        samples = [
            Sample(ids, tuple(range(len(prompt), len(ids))), tuple(draws))
            for ids, prompt, draws in zip(rows, prompts, replies, strict=True)
        ]
        prompts = [(*ids, 7, 8) for ids in rows]
    return samples


def random_tree(seed, count=6, longest=40):
    """Samples that branch from each other at random places. Some are equal, and some share nothing."""
    rng, rows, samples = random.Random(seed), [()], []
    for _ in range(count):
        stem = rng.choice(rows)
        ids = stem[: rng.randint(0, len(stem))] + tuple(rng.choices(range(3, 9), k=rng.randint(2, longest)))
        rows.append(ids := stem if stem and rng.random() < 0.15 else ids)
        positions = tuple(sorted(rng.sample(range(1, len(ids)), min(len(ids) - 1, 5))))
        samples.append(Sample(ids, positions, tuple(Draw(ids[position]) for position in positions)))
    return samples


def assert_plain_gradient(network, samples, tolerance=1e-4):
    """The loss is not linear, so sharing a node's loss as well as its state would show."""
    weights = torch.randn(sum(len(sample.draws) for sample in samples), generator=torch.Generator().manual_seed(0))
    logprobs = score(network, samples, 0.8, lambda scores: weights[scores.number] * (scores.logprob + 5) ** 2)
    model = stock(network)
    model.zero_grad()
    expected = torch.cat([plain_logprobs(model, sample, 0.8) for sample in samples])
    (weights * (expected + 5) ** 2).sum().backward()
    fast, plain = gradient(network.model) / (network.scaler.get_scale() if network.scaler else 1), gradient(model)
    assert (logprobs - expected).abs().max() < tolerance
    assert 0 < (fast - plain).norm() + 1e-30 < tolerance * plain.norm()
