"""Allowlists of JAX's primitives, by name. An unlisted primitive could be anything, so every guard rejects it.

A new JAX may stage a custom rule, a checkpoint or a collective under another name, as `jax_custom_vjp3` does.
"""

import jax
from jax.extend import core

from dam_kernels.jaxprs import activity, axes, tracing
from dam_kernels.jaxprs import equations as eq

# These have a linear backward pass, and under `vmap` equal a loop, except with the key types that `mapping` checks.
_ORDINARY = axes.ELEMENTWISE.union(
    """
    acos acosh asin asinh atan atanh bessel_i0e bessel_i1e cbrt clz complex conj digamma eq_to igamma igamma_grad_a
    igammac imag le_to lgamma lt_to mulhi nextafter polygamma population_count real reduce_precision
    regularized_incomplete_beta shift_right_arithmetic zeta
    acospi asinpi atan2pi atanpi cospi exp2m1 fma fmuladd log2 log2p1 one_minus_square sinpi tanpi
    bitcast_convert_type broadcast_in_dim concatenate dynamic_slice dynamic_update_slice empty gather iota pad reshape
    rev scatter scatter-add scatter-max scatter-min scatter-mul scatter-sub slice split squeeze stack tile transpose
    unstack zeros_like
    approx_top_k argmax argmin cumlogsumexp cummax cummin cumprod cumsum reduce reduce_and reduce_max reduce_min
    reduce_or reduce_prod reduce_sum reduce_xor sort top_k
    reduce_window reduce_window_max reduce_window_min reduce_window_sum select_and_gather_add select_and_scatter_add
    conv_general_dilated dot_general fft ragged_dot_general shared_gradient shared_product tangent_with_own_transpose
    cholesky cholesky_update eig eigh geqp3 geqrf householder_product lu lu_pivots_to_permutation ormqr qr schur svd
    triangular_solve tridiagonal_solve
    from_edtype to_edtype iota_2x32_shape random_bits random_clone random_fold_in random_gamma random_seed random_split
    random_unwrap random_wrap rng_bit_generator threefry2x32
    closed_call cond custom_jvp_call custom_linear_solve custom_vmap_call jit remat2 scan shard_map while
    debug_callback debug_print device_put optimization_barrier platform_index pure_callback reshard sharding_constraint
    stage
    addupdate empty_ref free_ref freeze get new_ref swap
    all_gather all_gather_invariant all_to_all axis_index pmax pmin ppermute psum psum_invariant pvary reduce_scatter
    """.split()  # noqa: SIM905
)
BACKWARD_RULE = "custom_vjp_call"


def name_of(eqn: core.JaxprEqn) -> str:
    """For messages."""
    return eqn.primitive.name


def is_known(eqn: core.JaxprEqn) -> bool:
    return eqn.primitive.name in _ORDINARY or eqn.primitive.name == BACKWARD_RULE


def may_be_a_backward_rule(eqn: core.JaxprEqn) -> bool:
    """Such a rule need not be linear."""
    return eqn.primitive.name not in _ORDINARY


def may_hold_an_unchecked_sum(eqn: core.JaxprEqn, is_expanded: bool = False) -> bool:
    """Whether it may contain a `psum` over an outer named axis that does not track varying values (`check_vma`)."""
    if eqn.primitive.name == "psum":
        return not all(isinstance(axis, int) for axis in eqn.params["axes"])
    if not is_known(eqn) and (is_expanded or activity.uses_named_axes(eqn)):
        return activity.uses_named_axes(eqn)
    if not is_known(eqn):  # a high-level primitive hides its equations and their effects until it is expanded
        traced = jax.jit(lambda operands: eq.bind(eqn, operands)).trace([atom.aval for atom in eqn.invars])
        return any(may_hold_an_unchecked_sum(each, True) for each in eq.body_of(traced.lojax.jaxpr).jaxpr.eqns)
    inside = () if eqn.primitive.name == "shard_map" else tracing.inner_jaxprs(eqn)
    return any(may_hold_an_unchecked_sum(each, is_expanded) for inner in inside for each in inner.eqns)


def embeds_without_noise(jaxpr: core.Jaxpr) -> bool:
    """Whether it has an embedding look-up, and draws no Gaussian noise."""
    eqns = list(tracing.walk(jaxpr))
    tables = (eqn.invars[0] for eqn in eqns if isinstance(eq.meaning(eqn), eq.Lookup))
    has_a_table = any(eq.is_ordinary_float(table) and len(eq.shape_of(table)) == 2 for table in tables)
    return has_a_table and all(is_known(eqn) and eqn.primitive.name != "erf_inv" for eqn in eqns)


def stops_a_gradient(eqn: core.JaxprEqn) -> bool:
    return eqn.primitive.name == "stop_gradient" and tracing.is_inexact(eqn.outvars[0].aval)


def sums_cotangents(eqn: core.JaxprEqn) -> bool:
    return eqn.primitive.name == "add_any"


def takes_ranges(eqn: core.JaxprEqn) -> bool:
    return eqn.primitive.name in ("slice", "split")
