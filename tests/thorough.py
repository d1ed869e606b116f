"""The cases that `make test` leaves to `make test-all`, to stay under 20 minutes on two slow cores.

Each costs seconds of compiling. Nearly all are one more type, level, seed or formula of a test
that runs.
"""

import re

from tvmops.runtime.processor import runnable_levels

_PATTERNS = (
    r"test_wide_accesses_no_spills_and_no_atomics\[float(16|32|64)-(True|False)-True",
    r"test_wide_accesses_no_spills_and_no_atomics\[(bfloat16-False|float32-True)",
    r"test_properties\.py.*\[float32-hard-(prior|softcap)\]",
    r"test_properties\.py.*\[(float32-soft_float64|float64-soft_float16|float64-hard-weight)",
    r"test_properties\.py.*\[bfloat16-soft",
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
    r"test_examples\.py::test_products\[(.*gated_mlp|emulated cuda-(conv2d|causal))",
    r"test_suite\.py::test_under_cuda_emulation\[(rope|gated_activation|distillation|log_softmax)",
    r"test_each_kind_of_operator\[transform",
    r"test_torch_func\[(vectorised|forward twice)",
    r"test_a_transformation\[(reverse twice|transposed batch)",
    r"test_a_repeated_call_gives_pytorchs_results\[(attention|linear_distillation)",
    r"test_odd_tensors\.py::test_inputs_and_upstreams\[(rope|linear_distillation)",
    r"test_each_rule_matches_the_reference_also_in_place\[float16",
    r"test_every_timed_declaration_gives_its_inputs_without_tvm",
    r"test_depth\.py.*\[(sinkhorn|cpu-elementwise|emulated cuda-(sinkhorn|elementwise))",
    r"test_(one_call_gives_the_value_and_gradients|nothing_under_a_mask_counts)\[emulated",
    r"test_tiles_use_their_unit_and_fit_each_chip\[attention",
    r"test_the_checker_allows_for_tf32_only_in_a_chain",
    r"test_large_tiles_have_no_conflicts_and_read_whole_sectors\[settings1",
    r"test_no_product_underflows\[x86-64-v2",
    r"test_workers_compile_and_call_after_the_parent_has_called\[forkserver",
    r"test_random_chains(\[0|_under_cuda_emulation\[36)\]",
    r"test_contractions_at_the_edges_of_tiles_and_blocks\[(lkija|ki,nkm)",
    r"test_sharded\.py::test_(other_types|masks_nans).*log_probs",
    r"test_sampled_candidates_agree_with_the_default\[.*-narrow\]",
    r"test_typed_operators\.py::test_the_tuner_compares.*\[pooled",
    r"test_composition\.py::test_the_loss\[none",
    r"test_calls\.py::test_mixed_precision\[bfloat16",
    rf"test_a_default_bundle_covers_every_option\[(?!{runnable_levels()[0]}-).*-bfloat16-",
)


def is_thorough(test_id):
    return any(re.search(pattern, test_id) for pattern in _PATTERNS)
