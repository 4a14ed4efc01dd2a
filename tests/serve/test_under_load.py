"""Many clients, a third of which hang up, while a worker is killed."""

import asyncio
import random
from contextlib import closing, suppress

import openai

from tests.support.command import read_lines, read_summary
from tests.support.live import wait_for
from tests.support.serving import Served

REQUESTS, CLIENTS = 2000, 64


def asking(number):
    """Prompts share prefixes and recur, so that cached and recomputed answers can be compared."""
    rng = random.Random(number % 250)
    prompt = [number % 5] * 32 + [rng.randrange(256) for _ in range(rng.randint(1, 30))]
    options = {"max_tokens": rng.randint(2, 12), "extra_body": {"ignore_eos": True, "return_token_ids": True}}
    return {"model": "tiny-hybrid", "prompt": prompt, "temperature": 0, **options}


async def ask(client, number):
    """The request's number on the server, its tokens and its text."""
    if number % 2:
        chunks = [await client.completions.create(**asking(number))]
    else:
        async with await client.completions.create(**asking(number), stream=True) as stream:
            chunks = [chunk async for chunk in stream]
    choices = [chunk.choices[0] for chunk in chunks]
    assert choices[-1].finish_reason == "length"
    tokens = [token for choice in choices for token in choice.token_ids]
    return int(chunks[0].id.split("-")[1]), tokens, "".join(choice.text for choice in choices)


async def storm(server):
    numbers, answers, rng = iter(range(REQUESTS)), {}, random.Random(0)
    clock = asyncio.get_running_loop().time

    async def one_client():
        latency_s = 0.1
        async with openai.AsyncOpenAI(**server.options) as client:
            for number in numbers:
                if number % 3:
                    began = clock()
                    answers[number] = await ask(client, number)
                    latency_s = clock() - began
                else:  # at some moment of a request's life, however fast the machine is
                    with suppress(TimeoutError):
                        answers[number] = await asyncio.wait_for(
                            ask(client, number), rng.random() * latency_s
                        )

    await asyncio.gather(*(one_client() for _ in range(CLIENTS)))
    return answers


def test_every_completed_answer_is_right_and_nothing_leaks(tmp_path):
    kill = f"faults=[{{kind: kill, when: queued, worker: decode, request: {REQUESTS // 4}}}]"
    with closing(Served(tmp_path, kill, "engine.blocks=512")) as server:
        answers = asyncio.run(storm(server))
        assert server.call("/health")[0] == 200
        assert server.openai.completions.create(**asking(1)).choices[0].token_ids == answers[1][1]
        wait_for(lambda: not server.metric("kvrig:requests_open"), "the aborts to land")
        assert server.metric("kvrig:faults_total", kind="kill") == 1
        server.run.process.terminate()
        assert server.exit_status() == 0, server.output  # no leak, and the reference agrees with every row

    rows, counts = read_lines(server.folder / "requests.jsonl"), read_summary(server.folder)["requests"]
    assert len(answers) >= REQUESTS * 2 // 3
    for number, (request, tokens, text) in answers.items():
        row, asked = rows[request], asking(number)
        assert (row["status"], row["output_token_ids"], row["text"]) == ("finished", tokens, text)
        assert (row["prompt_tokens"], len(tokens)) == (len(asked["prompt"]), asked["max_tokens"])
    assert not counts["failed"]
    assert "workload was not used" not in server.output  # its config names none
    aborted_lengths = {len(row["output_token_ids"]) for row in rows if row["status"] == "aborted"}
    assert min(aborted_lengths) == 0 and max(aborted_lengths) > 1
