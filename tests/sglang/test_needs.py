"""What a finding in SGLang is said to need."""

from cluster.config.file import load_config
from cluster.search.shrink import Shrinker
from cluster.search.trial import try_scenario
from tests.support.sglang import needs_sglang


@needs_sglang
def test_options_that_make_no_difference_are_not_needs():
    idle = "sglang.args.all={schedule_policy: lof, disable_radix_cache: true}"
    repro = load_config("sglang-lost-first-token", [idle])
    option, fault = Shrinker(repro, try_scenario(repro), None, lambda *_: None, try_scenario).needs()
    assert option == "SGLANG_MOONCAKE_SEND_AUX_TCP: true"
    assert fault.startswith("a connection that drops")
