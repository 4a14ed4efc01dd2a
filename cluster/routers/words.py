"""The served model's language. The word `w7` is token 7, and each answer follows from the whole prompt."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from tokenizers import Tokenizer, models, pre_tokenizers

from cluster.protocol.tags import digest_of, extend_stamps
from cluster.subjects.vllm import model as tag_model

MODEL_NAME = "tag-model"
VOCABULARY = 257  # as the built-in models have
WRONG_KV = VOCABULARY  # one more token, which the model says when a slot that it read was wrong

_END_TOKEN = 2
_FIRST_SAID = _END_TOKEN + 1  # so that no answer ends by chance
_CHAT_TEMPLATE = "{% for message in messages %}{{ message.content }} {% endfor %}"


def text_of(tokens: Sequence[int]) -> str:
    return " ".join("WRONG_KV" if token == WRONG_KV else f"w{token}" for token in tokens)


def tokens_of(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\bw(\d+)\b", text)))


def stamps_of(tokens: Sequence[int]) -> list[int]:
    stamps: list[int] = []
    extend_stamps(stamps, tokens)
    return stamps


def token_after(stamp: int) -> int:
    return _FIRST_SAID + digest_of(stamp) % (VOCABULARY - _FIRST_SAID)


def answer_to(prompt: Sequence[int], count: int) -> list[int]:
    stamps, answer = stamps_of(prompt), list[int]()
    while len(answer) < count:
        answer.append(token_after(stamps[-1]))
        extend_stamps(stamps, answer[-1:])
    return answer


def write_model(folder: Path, max_context: int) -> None:
    """With all that a router reads which tokenizes for itself."""
    folder.mkdir()
    words = Tokenizer(models.WordLevel({text_of([token]): token for token in range(WRONG_KV + 1)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": _CHAT_TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    model = json.loads((Path(tag_model.__file__).parent / "config.json").read_text())
    model |= {"max_position_embeddings": max_context, "vocab_size": WRONG_KV + 1, "eos_token_id": _END_TOKEN}
    (folder / "config.json").write_text(json.dumps(model))
