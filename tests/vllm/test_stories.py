"""What a story says of vLLM's calls and loads."""

from cluster.config.file import load_config
from cluster.driver.experiment import prepare
from cluster.search.trial import try_scenario
from tests.support.vllm import needs_vllm

pytestmark = needs_vllm


def test_a_story_names_a_shared_call_and_tells_a_wait_from_a_start():
    story = "\n".join(try_scenario(prepare(load_config("vllm-two-prompts")).config).story)
    assert story.count("arrives in the same call") == 1
    assert story.count("request 1 stops waiting for its load") == 1
    assert story.count("request 1 runs with the KV of") == 1
