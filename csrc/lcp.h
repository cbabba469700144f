// The LCP loss of one row, or its gradient.
//
//   loss = ((1 - lam) * sum_k BCE_k + lam * (alpha * E + beta * D)) / K
//
// An exclusion, or a dependency with one member, contributes -log p of a single literal. Such rules are called links,
// and only add to that literal's weight. The other dependencies are clauses, and contribute -log(1 - prod_j (1 - p_j)).
// A target t in [0, 1] gives its attribute the truth value t, and its negation 1 - t. fastloss/rules/loss_tables.py
// defines the layout of `state` and `table`.
//
// A thread group processes the row: its threads stride over the attributes, and sync() is a barrier. On the CPU a group
// is one thread, and each lane of V is a different row.
#pragma once

#include "loss_args.h"

namespace fastloss {

struct LcpLoss {
  struct IndexList {
    const int32_t *begin_ptr, *end_ptr;
    FL_INLINE const int32_t* begin() const { return begin_ptr; }
    FL_INLINE const int32_t* end() const { return end_ptr; }
  };

  // The scratch size per thread group, in elements of V. fastloss/native/calls.py computes it for compute_row's layout.
  static FL_INLINE int64_t get_scratch_size(const LossArgs& args) { return args.scratch_size; }

  // A literal is encoded as 2 * attribute + is_negated. Returns -value for a negated literal, else value.
  template <class V>
  static FL_INLINE V apply_literal_sign(int literal, V value) {
    return value * Scalar<V>(1 - 2 * (literal & 1));
  }

  // A literal's logit, clamped to be finite below so that the difference of two is never NaN.
  template <class V>
  static FL_INLINE V get_literal_logit(int literal, V z) {
    return clamp_min(apply_literal_sign(literal, z),
                     splat<V>(Scalar<V>(kIs32Bit<V> ? -3.4028234e38 : -1.7976931348623157e308)));
  }

  // The probabilities that any member is true, and that none is. Where the former would underflow, `shift` is nonzero
  // and the probability is any_true * exp(shift), which equals the sum of exp(z_j) to within rounding.
  template <class V>
  struct ClauseProbabilities {
    V any_true, none_true, shift;
  };

  template <class V>
  static FL_INLINE ClauseProbabilities<V> compute_clause_probabilities(IndexList members, const V* z,
                                                                       const V* min_probability) {
    V any_true{}, none_true = splat<V>(1);
    for (const int32_t* block_begin = members.begin_ptr; block_begin < members.end_ptr; block_begin += kSumBlockSize) {
      V block_any_true{}, block_none_true = splat<V>(1);
      for (int j :
           IndexList{block_begin,
                     members.end_ptr - block_begin < kSumBlockSize ? members.end_ptr : block_begin + kSumBlockSize}) {
        const V logit = apply_literal_sign(j, z[j >> 1]);
        block_any_true += block_none_true * sigmoid(logit, min_probability[j >> 1]);
        block_none_true *= sigmoid(-logit, min_probability[j >> 1]);
      }
      any_true += none_true * block_any_true;
      none_true *= block_any_true < Scalar<V>(0.5) ? 1 - block_any_true : block_none_true;
    }
    const auto underflows = any_true < Scalar<V>(1e-20);
    if (!any_of(underflows)) return {any_true, none_true, V{}};
    V max_logit = get_literal_logit(*members.begin_ptr, z[*members.begin_ptr >> 1]);
    BlockedSum<V> sum;
    for (int j : members) max_logit = clamp_min(max_logit, get_literal_logit(j, z[j >> 1]));
    for (int j : members) sum += exp_nonpositive(get_literal_logit(j, z[j >> 1]) - max_logit);
    return {underflows ? sum.value() : any_true, none_true, underflows ? max_logit : V{}};
  }

  // The truth value of the members' disjunction: 1 - prod_j (1 - t_j), computed without cancellation.
  template <class V>
  static FL_INLINE V compute_disjunction(IndexList members, const V* state) {
    V any_true{};
    for (const int32_t* block_begin = members.begin_ptr; block_begin < members.end_ptr; block_begin += kSumBlockSize) {
      V block_any_true{};
      for (int j : IndexList{block_begin, members.end_ptr - block_begin < kSumBlockSize ? members.end_ptr
                                                                                        : block_begin + kSumBlockSize})
        block_any_true += (1 - block_any_true) * state[j];
      any_true += (1 - any_true) * block_any_true;
    }
    return any_true;
  }

  template <bool Backward, class ThreadGroup, class V = typename ThreadGroup::V>
  static FL_INLINE RowResult<V> compute_row(const LossArgs& args, const ThreadGroup& group) {
    using Real = Scalar<V>;
    const int K = int(args.num_columns), num_sets = int(args.int_options[0]), num_clauses = int(args.int_options[1]);
    const Real bce_scale = Real(args.float_options[0]), exclusion_scale = Real(args.float_options[1]);
    const Real dependency_scale = Real(args.float_options[2]), gamma = Real(args.float_options[3]);
    const TensorView &weight = args.extra_inputs[1], &pos_weight = args.extra_inputs[2];
    const int32_t* table = static_cast<const int32_t*>(args.extra_inputs[0].data);
    auto get_list = [table](int i) { return IndexList{table + table[i], table + table[i + 1]}; };

    V* z = group.scratch;
    V* min_probability = z + K;
    V* state = min_probability + K;  // the literals' truth values, 1, then each set's sum minus its slack
    V* clause_grad = state + 2 * K + 1 + num_sets;
    V* shift = clause_grad + num_clauses;

    group.load_row(args.logits, z);
    group.load_row(args.targets, min_probability);
    BlockedSum<V> loss;
    V range_violation{};
    for (int k = group.rank; k < K; k += group.size) {
      const V target = min_probability[k];
      const V target_true = state[2 * k] = target == target ? target : V{};
      const V target_false = state[2 * k + 1] = target == target ? 1 - target : V{};
      range_violation += relu(-target_true) + relu(-target_false);
      min_probability[k] = compute_min_probability(z[k]);
    }
    if (group.rank == 0) state[2 * K] = splat<V>(1);
    group.sync();

    for (int s = group.rank; s < num_sets; s += group.size) {
      IndexList members = get_list(s);
      const Real slack = Real(*members.begin_ptr++);
      BlockedSum<V> truth_sum;
      for (int j : members) truth_sum += state[j];
      state[2 * K + 1 + s] = truth_sum.value() - slack;
    }
    for (int c = group.rank; c < num_clauses; c += group.size) {
      IndexList members = get_list(num_sets + c);
      V antecedent = splat<V>(dependency_scale);
      for (int num_conditions = *members.begin_ptr++; num_conditions; --num_conditions) {
        antecedent *= state[*members.begin_ptr++];
      }
      if (Backward) clause_grad[c] = shift[c] = V{};
      if (!any_of(antecedent != 0)) continue;
      const V scale = antecedent * compute_disjunction(members, state);
      const ClauseProbabilities<V> p = compute_clause_probabilities(members, z, min_probability);
      if (Backward) {
        clause_grad[c] = multiply_no_nan(scale, p.none_true / p.any_true);
        shift[c] = p.shift;
      } else {
        loss += multiply_no_nan(
            -scale, p.none_true < Real(0.5) ? compute_log1p(-p.none_true) : compute_log(p.any_true) + p.shift);
      }
    }
    group.sync();

    const V grad_output = Backward ? group.get_grad_output() : V{};
    for (int k = group.rank; k < K; k += group.size) {
      // The weights of -log p and of -log(1 - p), from the links and from BCE.
      const V target_true = state[2 * k], target_false = state[2 * k + 1];
      BlockedSum<V> true_links, false_links;
      // A link is encoded as 8 * source + 4 * excludes_self + 2 * is_dependency + is_negated.
      for (int link : get_list(num_sets + num_clauses + k)) {
        const V source = link & 4 ? relu(state[link >> 3] - (link & 1 ? target_true : target_false)) : state[link >> 3];
        const V link_weight = source * (link & 2 ? dependency_scale : exclusion_scale);
        if (link & 1) {
          false_links += link_weight;
        } else {
          true_links += link_weight;
        }
      }
      V bce_weight = splat<V>(bce_scale);
      if (weight.data) bce_weight *= group.load_column(weight, k);
      V bce_weight_true =
            multiply_no_nan(target_true, pos_weight.data ? bce_weight * group.load_column(pos_weight, k) : bce_weight),
        bce_weight_false = multiply_no_nan(target_false, bce_weight);

      V nll_true{}, nll_false{};  // -log p and -log(1 - p)
      if (!Backward || gamma != 0) {
        const V softplus_tail = -compute_log1p(-min_probability[k]);
        nll_true = relu(-z[k]) + softplus_tail;
        nll_false = relu(z[k]) + softplus_tail;
      }
      if (gamma != 0) {
        bce_weight_true = multiply_no_nan(bce_weight_true, exp_nonpositive(-gamma * nll_false));  // (1 - p)^gamma
        bce_weight_false = multiply_no_nan(bce_weight_false, exp_nonpositive(-gamma * nll_true));
      }
      const V weight_true = bce_weight_true + target_true * true_links.value(),
              weight_false = bce_weight_false + target_false * false_links.value();
      if (!Backward) {
        loss += multiply_no_nan(weight_true, nll_true) + multiply_no_nan(weight_false, nll_false);
        continue;
      }
      const V p_true = sigmoid(z[k], min_probability[k]), p_false = sigmoid(-z[k], min_probability[k]);
      V grad = multiply_no_nan(weight_false, p_true) - multiply_no_nan(weight_true, p_false);
      if (gamma != 0) {
        grad += multiply_no_nan(multiply_no_nan(bce_weight_false, gamma * p_false), nll_false) -
                multiply_no_nan(multiply_no_nan(bce_weight_true, gamma * p_true), nll_true);
      }
      for (int member : get_list(num_sets + num_clauses + K + k)) {  // 2 * clause + negated
        const int c = member >> 1;
        const V logit = get_literal_logit(member, z[k]);
        V p = sigmoid(logit, min_probability[k]);
        if (any_of(shift[c] != 0)) p = shift[c] != 0 ? exp_nonpositive(logit - shift[c]) : p;
        grad -= apply_literal_sign(member, multiply_no_nan(clause_grad[c], p));
      }
      z[k] = grad * grad_output;
    }
    if (Backward) group.store_row(args.grad_logits, z);
    group.sync();
    return {loss.value(), 1, !any_of(range_violation != 0)};
  }
};

}  // namespace fastloss
