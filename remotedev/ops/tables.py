"""The few ops whose schemas do not tell the whole story. Names have no overload unless given."""

import re

# These only rearrange metadata, so their CPU kernels serve a remote tensor as they are.
BORROWED_FROM_CPU = """
    as_strided view _reshape_alias unfold view_as_real view_as_complex is_set_to
    set_.source_Storage set_.source_Tensor _nested_view_from_buffer
""".split()

# Torch's own composite kernel runs on the client: the op aliases without saying so, reads only
# metadata, or takes CPU tensors.
LEFT_TO_TORCH = frozenset(
    """
    _unsafe_view unsafe_split unsafe_split_with_sizes lift is_same_size _has_same_storage_numel
    sparse_dim dense_dim is_coalesced is_pinned _pin_memory _assert_tensor_metadata empty_permuted
    _new_zeros_with_same_feature_meta _pack_padded_sequence _copy_from _copy_from_and_resize
    _nested_tensor_from_tensor_list _foreach_copy
    """.split()
)

METADATA_IN_PLACE = frozenset(
    "squeeze_ unsqueeze_ t_ transpose_ as_strided_ resize_as_ detach_ _resize_output_".split()
)

# The shape of the result depends on values, or the op reads one, or exists to raise at its line.
ALWAYS_WAIT = frozenset(
    """
    nonzero masked_select bincount _unique _unique2 unique_dim unique_consecutive linalg_lstsq
    unique_dim_consecutive _linalg_check_errors _nested_tensor_from_mask _nested_from_padded
    _to_sparse _to_sparse_csr _to_sparse_csc _to_sparse_bsr _to_sparse_bsc cholesky
    _sparse_mm_reduce_impl to_mkldnn _local_scalar_dense
    """.split()
)

# Numbers given to these decide the shape of the result, so they are part of the template.
SHAPED_BY_NUMBERS = frozenset({"arange", "range"})

# Arguments that the op changes although its schema does not say so.
UNDECLARED_WRITES = dict.fromkeys(
    (
        "native_batch_norm",
        "cudnn_batch_norm",
        "batch_norm_update_stats",
        "batch_norm_gather_stats",
        "batch_norm_gather_stats_with_counts",
    ),
    ("running_mean", "running_var"),
)

# Their kernels give new versions to the lists that they write. Fused optimizers do not.
BUMPING_VERSIONS = re.compile(r"_foreach_|\w+_copy$")

# In-place ops that ignore what their first argument held.
OVERWRITING = frozenset(
    """
    copy_ fill_ zero_ normal_ uniform_ bernoulli_ random_ exponential_ cauchy_ log_normal_
    geometric_ _foreach_zero_ _foreach_copy_
    """.split()
)

# As with CUDA, these accept CPU tensors of any shape for some argument.
INDEXING = "index.Tensor index.Tensor_out index_put index_put_ _index_put_impl_".split()
TAKING_HOST_TENSORS = re.compile(
    r"_?ctc_loss|_foreach_addc|_fused_(adam|adagrad|sgd)|_cudnn_ctc|_nested_|_test"
)

# They ask whether to use cuDNN or MIOpen. We answer no, so torch's own kernel is used.
BACKEND_QUERIES = re.compile(r"_use_\w+_ctc_loss")

# Positions of results that only the backward op reads. Their shapes vary by device.
OPAQUE_OUTPUTS = {
    "native_batch_norm": (1, 2),
    "_native_batch_norm_legit": (1, 2),
    "_native_batch_norm_legit_no_training": (1, 2),
    "_native_batch_norm_legit_functional": (1, 2),
    "_batch_norm_with_update": (1, 2, 3),
    "_batch_norm_no_update": (1, 2, 3),
    "native_layer_norm": (1, 2),
    "native_group_norm": (1, 2),
    "_fused_rms_norm": (1,),
    "log_sigmoid_forward": (1,),
    "_embedding_bag": (1, 2, 3),
    "_embedding_bag_forward_only": (1, 2, 3),
    "_thnn_fused_lstm_cell": (2,),
    "_thnn_fused_gru_cell": (1,),
    "_scaled_dot_product_flash_attention": tuple(range(1, 9)),
    "_scaled_dot_product_efficient_attention": (1, 2, 3),
    "_scaled_dot_product_cudnn_attention": tuple(range(1, 9)),
}

# Meta kernels let dtype mistakes through here, so an unusual mix is put to the worker.
CHECKING_DTYPES = re.compile(
    r"(add|badd|addb|b)?mm_?$|(add)?mv_?$|v?dot$|convolution$|(?!.*backward).*(loss|cross_entropy)"
    r"|_?upsample_"
)

# Which groups of `protocol.settings` can change an op's result.
SETTING_GROUPS = [
    (re.compile(r"attention"), ("matmul", "attention")),
    (re.compile(r"conv|rnn|lstm|gru|cudnn|batch_norm|grid_sampler"), ("matmul", "convolution")),
    (re.compile(r"mm|mv|dot|linalg|linear|cdist|euclid|cholesky|solve"), ("matmul",)),
]

# Composites that do the same on every device, so they can run on placeholders.
SAME_ON_EVERY_DEVICE = frozenset("clone _to_copy sum mean rsub repeat constant_pad_nd".split())

# The ops of ordinary training for which fake tensors give a CPU's own answers, as the sweep of
# torch's samples shows. A first step on a CPU worker then has no need to wait.
FAKED_WELL_ON_CPU = re.compile(
    r"convolution|native_(batch|layer)_norm|embedding|index|nll_loss|max_pool|_adaptive_avg_pool"
    r"|_scaled_dot_product|_foreach|(select|slice|mse_loss)_backward$|stack$|linalg_vector_norm"
)

# Composites whose C++ reads a tensor's memory as if it were on the CPU.
READING_POINTERS = re.compile(
    r"aten::(_?fbgemm_|choose_qparams_optimized|quantized_\w+_cell|_saturate_weight_to_fp16"
    r"|_rowwise_prune|_wrapped_|_reshape_from_tensor|_sobol_engine_)"
)
