// The C interface of the margin softmax kernels, as packed by fastloss/ops/margin_softmax/cpu.py.
//
// The names follow fastloss/ops/margin_softmax/args.py. Pointers refer to contiguous tensors, and are null for an
// omitted input or an output that is not requested. A class index is an index into `sampled_classes` or, without
// sampling, into this rank's classes. Each class has `num_sub_centers` centers, and each center is a row of `weight`.
#pragma once

#include "../loss_args.h"

namespace fastloss {

// Error codes. Any other return value is the number of bytes that the call allocated.
constexpr int64_t kOutOfMemory = -1, kModifiedWeight = -2;

enum Transform : int64_t { kIdentity, kMvSoftmax, kCurricularFace, kCircle, kSphereFace2 };

struct ForwardArgs {
  int64_t batch_size, embedding_size;  // B and D
  int64_t num_sampled_classes;         // all of this rank's classes without sampling
  int64_t num_sub_centers, class_start;
  DType precision;  // the minimum precision of the GEMMs; see formats.h
  int64_t num_threads;
  int64_t available_bytes;  // fewer threads run if their scratch memory would exceed it
  Transform transform;
  double scale, interclass_threshold;  // the threshold is infinite if the filter is off
  const float* x_normalized;           // [B, D]
  const float* mining_threshold;       // [B]; null without mining
  const float* transform_parameters;   // null for kIdentity
  const int64_t* labels;               // [B]
  const int64_t* sampled_classes;      // [num_sampled_classes], sorted; null without sampling
  TensorView weight;
};

// The cosines of the first classes, [classes, num_sub_centers, B], saved by the forward pass for the weight gradient.
struct CacheBuffer {
  char* data;
  int64_t bytes;
};

// See fastloss/ops/margin_softmax/checksums.py.
struct Checksums {
  float* values;              // [num_sampled_classes * num_sub_centers]; null unless the gradient is deferred
  const float* coefficients;  // [D]
  double tolerance;
};

// The forward pass reduces over each row's negatives except the nearest: the log-sum-exp, the sum of the logits, or
// both.
enum SumKind { kLse, kLogitSum, kNumSumKinds };

struct ForwardResult {
  float* sums[kNumSumKinds];    // [B]
  float* grad_x[kNumSumKinds];  // [B, D], the gradient of each sum with respect to x_normalized
  float* nearest_cosine;        // [B], the cosine of the nearest negative
  float* center_sum;            // [D], the sum of the normalized centers
  float* bias_grad;             // [B], the sum of dH/db over all negatives; only with sums[kLogitSum]
  int64_t* nearest_center;      // [B], the weight row of the nearest negative
  CacheBuffer cache;
  Checksums checksums;
};

struct GradientRecord {
  const float* lse;                      // [B]
  const float* grad_sums[kNumSumKinds];  // [B]
  const float* grad_cosines;             // [P, B], for the cosines at center_indices
  const float* center_sum_grad;          // [D]
  const int64_t* center_indices;         // [P, B], weight rows with explicit gradients; [1] is nearest_center
  int64_t num_indexed_centers;           // P
  CacheBuffer cache;
  Checksums checksums;
};

// One step of AdamW if exp_avg_sq is given, of Riemannian RMSprop if mean_square is, and otherwise of SGD, for which
// exp_avg is the momentum buffer.
struct OptimizerStep {
  double grad_scale, lr, weight_decay, beta1, beta2, eps, bias_corrections[2];
  int64_t nesterov;
  int64_t stochastic_rounding, rounding_key;  // rounding_key seeds this step's rounding to 16 bits
  TensorView weight, exp_avg, exp_avg_sq;
  float* mean_square;  // [weight rows]
};

// The weight gradient is applied if optimizer_step.weight is given, and otherwise written to `out` if that is given.
// With neither, only sum_of_squares is computed.
struct GradientDestination {
  int64_t start, stop;     // the range of class indices
  int64_t out_start;       // the class index of out's first row; if negative, `out` is indexed as `weight`
  double* sum_of_squares;  // the gradient's squared L2 norm is added to it
  TensorView out;
  OptimizerStep optimizer_step;
};

// A range of weight rows to update with a dense gradient.
struct RowUpdateArgs {
  int64_t start, stop, embedding_size, num_threads;
  const bool* mask;     // [stop - start], the rows to update; null for all
  TensorView gradient;  // [stop - start, D]; zero if not given
};

struct TopKResult {
  int64_t k;
  float* cosines;    // [B, k], descending
  int64_t* classes;  // [B, k]
};

}  // namespace fastloss
