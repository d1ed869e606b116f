"""The cases that `make test` leaves to `make test-all`, to stay well under 15 minutes on two cores.

Each costs seconds of compiling. Nearly all are one more type, level or seed of a test that runs.
"""

import re

from tvmops.runtime.processor import runnable_levels

_PATTERNS = (
    r"test_wide_accesses_no_spills_and_no_atomics\[float(16|32|64)-(True|False)-True",
    r"test_wide_accesses_no_spills_and_no_atomics\[(bfloat16-False|float32-True)",
    r"test_properties\.py.*\[float32-hard-(prior|softcap)\]",
    r"test_properties\.py.*\[(float32-soft_float64|float64-soft_float16|float64-hard-weight)",
    r"test_properties\.py.*\[bfloat16-soft",
    r"test_each_rule_matches_the_reference_also_in_place\[float16.*-(x86-64|x86-64-v2|16 lanes)\]",
    r"test_each_rule_type_and_kind_of_label\[(True-float16|False-float64|True-bfloat16)",
    r"test_random_graphs\.py::test_on_the_cpu\[(4|5|[7-9]|1[01])\]",
    r"test_random_graphs\.py::test_under_cuda_emulation\[26\]",
    r"test_a_peer_agrees_or_declines\[\w+-work[356]-",
    r"test_a_peer_agrees_or_declines\[stock-work[14]-",
    r"test_eager_agrees_on_repeated_rows\[work2\]",
    r"test_sampled_candidates_agree_with_the_default\[cuda:sm_90-(wide|columns)\]",
    r"test_math\.py.*-x86-64\]",
    r"test_wide_accesses_no_spills_and_no_atomics\[(float16|float64|bfloat16-True-True)",
    r"test_properties\.py.*\[(float32-hard-weight\]|float64-soft|float16-soft)",
    r"test_each_rule_matches_the_reference_also_in_place\[.*-x86-64\]",
    r"peers_agree_on_every_gradient\[(cross_entropy-|distil|focal|.*work[689]\])",
    r"test_a_users_operator_needs_a_shape_and_meets_only_the_copy",
    r"test_sampled_candidates_agree_with_the_default\[x86.*-wide\]",
    r"test_random_graphs\.py::test_(on_the_cpu\[[036]|under_cuda_emulation\[25)\]",
    r"test_math\.py.*-x86-64-v2\]",
    r"test_arrays_broadcast_and_gradients_are_summed_back\[shapes[57]-emulated",
    r"test_a_general_program\[(elementwise|transpose|first column|plain softmax)-",
    r"test_every_option_with_mixed_types\[float32",
    r"test_examples\.py.*emulated cuda\]",
    rf"test_a_default_bundle_covers_every_option\[(?!{runnable_levels()[0]}-).*-bfloat16-",
)


def is_thorough(test_id):
    return any(re.search(pattern, test_id) for pattern in _PATTERNS)
