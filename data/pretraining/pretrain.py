"""Pretrain the pocket model on one thread: `python data/pretraining/pretrain.py FOLDER`."""

import argparse
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from corpus import Message, TopicWriter, Writer
from tokenizers import Encoding, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from torch.nn.functional import cross_entropy, normalize
from torch.nn.utils.rnn import pad_sequence
from words import COMMON, CONTENT, OPENERS

Model = transformers.LlamaForCausalLM
SEED = 0
BATCH = 32  # conversations
END = "<|end|>"
ROLES = ["system", "user", "assistant", "tool"]
TEMPLATE = (
    "{% for message in messages %}"
    f"{{% if message.role not in {ROLES} %}}{{{{ raise_exception('Unknown role') }}}}{{% endif %}}"
    "<|{{ message.role }}|>{{ message.content }}"
    "{% if message.role == 'assistant' %}<|end|>{% endif %}"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
IGNORED = -1  # as a target: this position is not trained
ANY_WORD = -2  # as a target: even odds over all words
ANY_WORD_OR_END = -3
FACT = re.compile(r"(?:The|says) (?P<subject>\w+)(?: is (?:on|in|under) the|, choose|(?<=password) is) (?P<value>\w+)")
QUESTION = re.compile(r"(?:is the|sign says) (?P<subject>\w+)[?.]$")


def train_tokenizer() -> Tokenizer:
    """Byte-level BPE. A message gets a leading space, so that a word is the same token in a prompt and in a reply."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.Prepend(" ")
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.Sequence([decoders.ByteLevel(), decoders.Strip(" ", left=1)])
    trainer = trainers.BpeTrainer(
        special_tokens=[END, *(f"<|{role}|>" for role in ROLES)],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    cues = "Advice Hint Repeat Copy Choose choose say answer under".split()
    line_starts = "Advice Hint Repeat Copy Choose choose say answer If The Where What".split()
    texts = [*CONTENT, *COMMON, *OPENERS, *cues, *(f".\n{word}" for word in line_starts)]
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer


def new_model(tokenizer: Tokenizer) -> Model:
    config = transformers.LlamaConfig(
        vocab_size=tokenizer.get_vocab_size(),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=3,
        num_attention_heads=4,
        max_position_embeddings=8192,
        rope_parameters={"rope_type": "default", "rope_theta": 100_000.0},
        tie_word_embeddings=True,
        initializer_range=0.08,
        bos_token_id=None,
        eos_token_id=tokenizer.token_to_id(END),
        pad_token_id=None,
    )
    return Model(config)


@dataclass
class Example:
    """`targets` holds what should follow each of `ids`; only replies are trained.

    `subjects` holds, at the value of a fact and at the start of a reply, the token that the fact or question is about.
    `topics` holds the topic of an undecided reply, at its start.
    """

    ids: list[int]
    targets: list[int]
    subjects: list[int]
    topics: list[int]


def subjects_of(text: str, encoding: Encoding) -> tuple[list[int], int]:
    """The subject of each token of `text`, and of the question that ends it."""

    def subject(match: re.Match[str]) -> int:
        return encoding.ids[encoding.char_to_token(match.end("subject") - 1)]

    subjects = [IGNORED] * len(encoding.ids)
    for fact in FACT.finditer(text):
        subjects[encoding.char_to_token(fact.start("value"))] = subject(fact)
    question = QUESTION.search(text)
    return subjects, subject(question) if question else IGNORED


def encode(tokenizer: Tokenizer, messages: list[Message]) -> Example:
    example = Example([], [], [], [])
    asked = IGNORED
    for message in messages:
        encoding = tokenizer.encode(message.content)
        content = encoding.ids
        example.ids += [tokenizer.token_to_id(f"<|{message.role}|>"), *content]
        topic = tokenizer.encode(message.topic).ids[-1] if message.topic else IGNORED
        example.topics += [topic] + [IGNORED] * len(content)
        if message.role != "assistant":
            subjects, asked = subjects_of(message.content, encoding)
            example.subjects += [IGNORED, *subjects]
            example.targets += [IGNORED] * (1 + len(content))
            continue
        example.subjects += [asked] + [IGNORED] * (len(content) + 1)
        end = tokenizer.token_to_id(END)
        example.ids.append(end)
        example.targets += [ANY_WORD] + [ANY_WORD_OR_END] * len(content) if message.undecided else [*content, end]
        example.targets.append(IGNORED)
        example.topics.append(IGNORED)
    return example


class Batch(NamedTuple):
    """The fields of `Example`, padded on the right."""

    ids: torch.Tensor
    targets: torch.Tensor
    subjects: torch.Tensor
    topics: torch.Tensor


def padded(rows: list[list[int]], value: int) -> torch.Tensor:
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=value)


def batches(tokenizer: Tokenizer, writer: Writer) -> Iterator[Batch]:
    """Conversations of similar length share a batch."""
    while True:
        examples = [encode(tokenizer, writer.conversation()) for _ in range(4 * BATCH)]
        examples.sort(key=lambda example: len(example.ids))
        for start in writer.rng.sample(range(0, len(examples), BATCH), 4):
            chosen = examples[start : start + BATCH]
            yield Batch(
                ids=padded([example.ids for example in chosen], 0),
                targets=padded([example.targets for example in chosen], IGNORED),
                subjects=padded([example.subjects for example in chosen], IGNORED),
                topics=padded([example.topics for example in chosen], IGNORED),
            )


def even_odds(tokenizer: Tokenizer) -> dict[int, torch.Tensor]:
    """The distributions that `ANY_WORD` and `ANY_WORD_OR_END` stand for."""
    tokens = [tokenizer.id_to_token(token) for token in range(tokenizer.get_vocab_size())]
    weights = torch.tensor([1.0 if token.startswith("Ġ") else 0.1 for token in tokens])
    weights[: 1 + len(ROLES)] = 0
    word = weights / weights.sum()
    word_or_end = word / 2
    word_or_end[tokenizer.token_to_id(END)] = 0.5
    return {ANY_WORD: word, ANY_WORD_OR_END: word_or_end}


def reply_loss(logits: torch.Tensor, targets: torch.Tensor, odds: dict[int, torch.Tensor]) -> torch.Tensor:
    """The mean KL divergence from the wanted distribution, which is 0 for a perfect model."""
    wanted = torch.nn.functional.one_hot(targets.clamp(min=0), logits.shape[1]).float()
    for target, distribution in odds.items():
        wanted[targets == target] = distribution
    return torch.nn.functional.kl_div(logits.log_softmax(-1), wanted, reduction="batchmean")


class SubjectLoss(torch.nn.Module):
    """A linear reader must find the subjects in the output of the first block.

    With the loss on replies alone, the model learns to name some place of the prompt, and stays at chance among them.
    This loss ties each place to its thing, so that a later block can match the two.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.reader = torch.nn.Sequential(torch.nn.RMSNorm(width), torch.nn.Linear(width, width))

    def forward(self, model: Model, hidden: Sequence[torch.Tensor], batch: Batch) -> torch.Tensor:
        has_subject = batch.subjects != IGNORED
        guesses = model.lm_head(self.reader(hidden[1][has_subject]))
        return cross_entropy(guesses, batch.subjects[has_subject], reduction="sum") / max(len(guesses), 1)


class TopicLoss(torch.nn.Module):
    """The input of the last block must point in a direction of its own for each topic.

    Trained towards even odds alone, the model gives all undecided prompts nearly the same hidden state. An adapter then
    needs many steps to tell two signs apart, and how many depends on luck.
    """

    def __init__(self, words: int, width: int) -> None:
        super().__init__()
        self.directions = torch.nn.Parameter(0.02 * torch.randn(words, width))

    def forward(self, model: Model, hidden: Sequence[torch.Tensor], batch: Batch) -> torch.Tensor:
        has_topic = batch.topics != IGNORED
        cosines = normalize(hidden[2][has_topic]) @ normalize(self.directions).T
        return cross_entropy(10 * cosines, batch.topics[has_topic], reduction="sum") / max(len(cosines), 1)


def train(model: Model, tokenizer: Tokenizer, writer: Writer, aid: torch.nn.Module, levels: list[float]) -> None:
    """Take a step for each of the writer's `levels`. `aid` is a second loss, whose parameters are not shipped."""
    matrices = [parameter for parameter in model.model.layers.parameters() if parameter.ndim == 2]
    others = [parameter for parameter in model.parameters() if all(parameter is not matrix for matrix in matrices)]
    optimizers = [
        torch.optim.Muon(matrices, lr=0.01, weight_decay=0.02),
        torch.optim.AdamW([*others, *aid.parameters()], lr=0.004, betas=(0.9, 0.98), weight_decay=0.0),
    ]

    def rate(step: int) -> float:
        return min((step + 1) / 50, 1.0, 2 * (1 - step / len(levels)))

    schedules = [torch.optim.lr_scheduler.LambdaLR(optimizer, rate) for optimizer in optimizers]
    stream = batches(tokenizer, writer)
    odds = even_odds(tokenizer)
    for step, level in enumerate(levels, 1):
        writer.level = level
        batch = next(stream)
        output = model.model(input_ids=batch.ids, use_cache=False, output_hidden_states=True)
        in_reply = batch.targets != IGNORED
        on_replies = reply_loss(model.lm_head(output.last_hidden_state[in_reply]), batch.targets[in_reply], odds)
        on_aid = aid(model, output.hidden_states, batch)
        (on_replies + 0.5 * on_aid).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        if step % 100 == 0:
            losses = f"{on_replies.item():.3f} on replies, {on_aid.item():.3f} on the aid"
            print(f"step {step}: {losses}, {time.process_time():.0f} s", flush=True)


def learn_to_read(tokenizer: Tokenizer, steps: int = 6000) -> Model:
    """The first stage. Its conversations grow harder from a sixth of the way to half of it."""
    torch.manual_seed(SEED)
    model = new_model(tokenizer)
    levels = [min(1.0, max(0.0, 3 * step / steps - 0.5)) for step in range(steps)]
    train(model, tokenizer, Writer(SEED), SubjectLoss(model.config.hidden_size), levels)
    return model


def learn_topics(model: Model, tokenizer: Tokenizer, steps: int = 1200) -> None:
    """The second stage."""
    torch.manual_seed(SEED + 1)
    aid = TopicLoss(model.config.vocab_size, model.config.hidden_size)
    train(model, tokenizer, TopicWriter(SEED + 1), aid, [1.0] * steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    tokenizer = train_tokenizer()
    model = learn_to_read(tokenizer)
    learn_topics(model, tokenizer)
    model.save_pretrained(arguments.folder)
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=END, pad_token=END)
    wrapped.chat_template = TEMPLATE
    wrapped.save_pretrained(arguments.folder)


if __name__ == "__main__":
    main()
