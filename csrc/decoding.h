// The CPU driver of the rule decoders, and its solvers other than that of csrc/closure.h.
//
// A solver is constructed from `DecodeArgs`. Its `solve_row` reads one row's scores, which are finite doubles, and sets
// the true attributes in `selected`, which is initially false.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "loss_args.h"

namespace fastloss {

struct IndexArray {
  const int32_t* data;
  int64_t size;
  int operator[](int64_t index) const { return data[index]; }
};

// As packed by fastloss/rules/native_decoders.py.
struct DecodeArgs {
  TensorView logits;  // [num_rows, num_attributes]
  bool* rows;         // the output; contiguous, with the shape of `logits`
  int64_t num_rows, num_attributes, num_threads;
  IndexArray columns;  // the attributes to decode; the tables refer to them by their index in this array
  IndexArray tables[6];  // specific to the solver
};

constexpr double kMaxScore = 0x1p900, kScoreScale = 0x1p-64;

// Scales the scores so that no sum overflows, and replaces each infinity with a value that dominates the finite ones.
inline void clamp_large_scores(std::vector<double>& scores) {
  double bound = kScoreScale;
  for (double& score : scores) {
    score *= kScoreScale;
    bound += std::isinf(score) ? 0 : 2 * std::abs(score);
  }
  for (double& score : scores) score = std::clamp(score, -bound, bound);
}

template <class Solver>
void decode_rows(const DecodeArgs& args) {
  const IndexArray columns = args.columns;
  const int64_t chunk_size = 1 + 2048 / columns.size;
#pragma omp parallel num_threads(int(args.num_threads)) if (args.num_rows > chunk_size)
  {
    const TensorView logits = args.logits;
    Solver solver(args);
    std::vector<double> scores(columns.size);
    std::vector<uint8_t> selected(columns.size);
#pragma omp for schedule(dynamic, chunk_size)
    for (int64_t row = 0; row < args.num_rows; ++row) {
      bool has_large_score = false;
      for (int64_t k = 0; k < columns.size; ++k) {
        scores[k] = read_elements<double>(logits, row * logits.stride[0] + columns[k] * logits.stride[1]);
        has_large_score |= std::abs(scores[k]) > kMaxScore;
      }
      if (has_large_score) clamp_large_scores(scores);
      std::fill(selected.begin(), selected.end(), false);
      solver.solve_row(scores.data(), selected.data());
      for (int64_t k = 0; k < columns.size; ++k) args.rows[row * args.num_attributes + columns[k]] = selected[k];
    }
  }
}

// The heuristic of fastloss/rules/compensation.py. A clause is violated if all its literals are false. Its first
// literals are the members, and the rest are the negated conditions.
class CompensationSolver {
 public:
  explicit CompensationSolver(const DecodeArgs& args)
      : clause_starts_(args.tables[0]),
        member_counts_(args.tables[1]),
        literals_(args.tables[2]),
        num_columns_(args.columns.size) {}

  void solve_row(const double* scores, uint8_t* selected) const {
    for (int64_t k = 0; k < num_columns_; ++k) selected[k] = scores[k] > 0;
    auto is_true = [&](int literal) { return selected[literal >> 1] ^ (literal & 1); };
    auto get_score = [&](int literal) { return literal & 1 ? -scores[literal >> 1] : scores[literal >> 1]; };
    for (int64_t clause = 0; clause < member_counts_.size; ++clause) {
      int num_true = 0;
      for (int i = clause_starts_[clause]; i < clause_starts_[clause + 1]; ++i) num_true += is_true(literals_[i]);
      if (num_true) continue;
      const int32_t* begin = literals_.data + clause_starts_[clause];
      auto is_less_probable = [&](int a, int b) { return get_score(a) < get_score(b); };
      selected[*std::max_element(begin, begin + member_counts_[clause], is_less_probable) >> 1] ^= 1;
    }
  }

 private:
  IndexArray clause_starts_, member_counts_, literals_;
  int64_t num_columns_;
};

// The two passes of fastloss/rules/forest.py. Node 0 is the virtual root, and the groups are in breadth-first order.
class ForestSolver {
 public:
  explicit ForestSolver(const DecodeArgs& args)
      : column_nodes_(args.tables[0]),
        group_starts_(args.tables[1]),
        members_(args.tables[2]),
        parents_(args.tables[3]),
        is_exclusive_(args.tables[4]),
        is_required_(args.tables[5]),
        subtree_scores_(members_.size + 1),
        is_true_(members_.size + 1, true) {}

  void solve_row(const double* scores, uint8_t* selected) {
    std::fill(subtree_scores_.begin(), subtree_scores_.end(), 0);
    for (int64_t k = 0; k < column_nodes_.size; ++k) subtree_scores_[column_nodes_[k]] += scores[k];
    for (int64_t group = parents_.size; group--;) subtree_scores_[parents_[group]] += select_nodes(group);
    for (int64_t group = 0; group < parents_.size; ++group) {
      const int is_parent_true = is_true_[parents_[group]];
      for (int i = group_starts_[group]; i < group_starts_[group + 1]; ++i) is_true_[members_[i]] &= is_parent_true;
    }
    for (int64_t k = 0; k < column_nodes_.size; ++k) selected[k] = is_true_[column_nodes_[k]];
  }

 private:
  // Records which members are true if their parent is, and returns the sum of their scores.
  double select_nodes(int64_t group) {
    const int begin = group_starts_[group], end = group_starts_[group + 1];
    const bool is_exclusive = is_exclusive_[group];
    int best_node = members_[begin];
    double best_score = subtree_scores_[best_node], sum = 0;
    for (int i = begin; i < end; ++i) {
      const int node = members_[i];
      const double score = subtree_scores_[node];
      is_true_[node] = !is_exclusive & (score > 0);
      sum += is_true_[node] * score;  // the signs are unpredictable, so this loop avoids branches
      best_node += (score > best_score) * (node - best_node);
      best_score = std::max(best_score, score);
    }
    const bool adds_best_node = !is_true_[best_node] & ((best_score > 0) | is_required_[group]);
    is_true_[best_node] |= adds_best_node;
    return sum + adds_best_node * best_score;
  }

  IndexArray column_nodes_, group_starts_, members_, parents_, is_exclusive_, is_required_;
  std::vector<double> subtree_scores_;
  std::vector<int> is_true_;
};

// Finds the longest path from each root of a zero-suppressed decision diagram (Minato 1993) to its accepting terminal.
// A node's high edge sets its column. Nodes 0 and 1 are the terminals, and children precede their parents.
class DiagramSolver {
 public:
  explicit DiagramSolver(const DecodeArgs& args)
      : roots_(args.tables[0]),
        columns_(args.tables[1]),
        low_(args.tables[2]),
        high_(args.tables[3]),
        path_scores_(columns_.size) {
    path_scores_[kReject] = -std::numeric_limits<double>::infinity();
  }

  void solve_row(const double* scores, uint8_t* selected) {
    for (int64_t node = kAccept + 1; node < columns_.size; ++node) {
      path_scores_[node] = std::max(path_scores_[low_[node]], path_scores_[high_[node]] + scores[columns_[node]]);
    }
    for (int64_t i = 0; i < roots_.size; ++i) {
      for (int node = roots_[i]; node > kAccept;) {
        const bool is_high = (path_scores_[node] > path_scores_[low_[node]]) | (low_[node] == kReject);
        selected[columns_[node]] = is_high;
        node = low_[node] + is_high * (high_[node] - low_[node]);
      }
    }
  }

 private:
  static constexpr int kReject = 0, kAccept = 1;
  IndexArray roots_, columns_, low_, high_;
  std::vector<double> path_scores_;
};

}  // namespace fastloss
